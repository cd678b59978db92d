"""The commands of the three-region guide, read from the guide itself."""

import re
import textwrap

from checking import ROOT


def region_steps() -> dict[str, str]:
    """The shell block of each numbered step, by the step's title."""
    text = (ROOT / "docs" / "deploy.md").read_text(encoding="utf-8")
    section = text.partition("\n## Three regions\n")[2].partition("\n#")[0]
    steps = re.findall(r"^\d\. \*\*(.+?)\*\*.*?```sh\n(.*?)^ *```", section, re.DOTALL | re.MULTILINE)
    return {title.rstrip("."): textwrap.dedent(block) for title, block in steps}
