.PHONY: xgrammar

configure: xgrammar

xgrammar: environment
	@scripts/xgrammar.sh $(BUILD)/deps
