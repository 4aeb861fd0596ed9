"""A Griffe extension for docstring entries that describe several names at once."""

import re

import griffe

_GROUP = re.compile(r"^(\w+(?:, \w+)+)((?:\n {4}.*)+)", re.M)


class SplitGroups(griffe.Extension):
    """Give each name its own entry, or all would be shown with the first one's type and default."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = _GROUP.sub(
                lambda group: "\n".join(name + group[2] for name in group[1].split(", ")),
                obj.docstring.value,
            )
