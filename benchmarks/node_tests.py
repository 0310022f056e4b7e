"""Runs the ONNX standard's node tests, and prints the pass rate and why cases do not pass."""

import argparse
import re
import sys
from collections import defaultdict
from pathlib import Path

import tilewright

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from node_cases import all_cases, operators_page, run_case  # noqa: E402


def failure(case, target):
    try:
        run_case(case, target)
    except tilewright.Error as error:
        return "refused: " + re.sub(r" node '.*?':| \(x\d+\)", "", str(error))
    except AssertionError:
        return "DIFFERS"
    except Exception as error:
        return f"CRASHES: {error!r}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--write-docs", action="store_true", help="only write docs/operators.md")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    if options.write_docs:
        (ROOT / "docs" / "operators.md").write_text(operators_page())
        return
    cases = [case for case in all_cases() if re.search(options.pattern, case.name)]
    if not cases:
        parser.error("no case has such a name")
    reasons = defaultdict(list)
    for case in cases:
        reasons[failure(case, options.target)].append(case.name)
    passed = len(reasons.pop(None, []))
    for reason, names in sorted(reasons.items(), key=lambda item: -len(item[1])):
        shown = names[:2] if reason.startswith("refused") else names
        print(f"{len(names):5}  {reason}  [{', '.join(shown)}]")
    print(f"{passed} of {len(cases)} pass ({passed / len(cases):.1%})")


if __name__ == "__main__":
    main()
