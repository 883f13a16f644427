"""A step's results, saved as they come, so that a step which is cut short goes on where it stopped."""

import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEP_LIMIT_S = 450  # With its tidying up, a step then takes under eight minutes.


class Journal:
    def __init__(self, folder: Path, step: str) -> None:
        """From now on the program has STEP_LIMIT_S. Running it again gives it as long for what is left."""
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{step}.json"
        self.results: dict[str, Any] = json.loads(self.path.read_text()) if self.path.exists() else {}

        def stop(*_: object) -> None:
            raise SystemExit(f"{step} was stopped; run it again to go on from {self.path}")

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGALRM, stop)
        signal.alarm(STEP_LIMIT_S)

    def once(
        self, name: str, measure: Callable[[], Any], is_final: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """A saved result is used again only if it `is_final`, so that a check which failed is tried again."""
        if name not in self.results or not is_final(self.results[name]):
            self.results[name] = measure()
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(self.results, indent=1))
            draft.replace(self.path)
        return self.results[name]
