millrace_test(text_test text)
