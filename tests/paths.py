from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
DIGITS = EXAMPLES / "digits"
FIXTURES = ROOT / "tests" / "fixtures"
