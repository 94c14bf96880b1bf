"""The example price policy, taken from its page unchanged."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/pricing.md"


def save_documented_policy(folder):
    [source] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (folder / "headroom.py").write_text(source)
    return f"{folder}/headroom.py:Headroom"
