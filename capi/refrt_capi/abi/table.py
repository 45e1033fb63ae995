"""Reads `table.txt`: the order, types and versions of the fields of each struct, and the values of each enum."""

from dataclasses import dataclass
from importlib import resources

_FORMAT = "1"


@dataclass(frozen=True)
class Field:
    name: str
    since: int
    result: str
    parameters: tuple[str, ...] | None
    """None for a field that is no function."""

    @property
    def returns_status(self) -> bool:
        return self.result == "OrtStatus*"

    def declaration(self, name: str) -> str:
        if self.parameters is None:
            return f"{self.result} {name}"
        return f"{self.result} (*{name})({', '.join(self.parameters) or 'void'})"


STRUCTS: dict[str, dict[str, Field]] = {}
CALLBACKS: dict[str, Field] = {}
ENUMS: dict[str, dict[str, int]] = {}


def _read() -> int:
    heading: dict[str, str] = {}
    fields: dict[str, Field] = {}
    for line in resources.files(__package__).joinpath("table.txt").read_text().splitlines():
        kind, _, rest = line.partition(" ")
        name, *items = rest.split("; ")
        if kind == "struct":
            fields = STRUCTS[name] = {}
        elif kind in ("slot", "data"):
            fields[name] = Field(name, int(items[0]), items[1], tuple(items[2:]) if kind == "slot" else None)
        elif kind == "callback":
            CALLBACKS[name] = Field(name, 1, items[0], tuple(items[1:]))
        elif kind == "enum":
            ENUMS[name] = {key: int(value) for key, value in (item.split("=") for item in items)}
        else:
            heading[kind] = name
    if heading["format"] != _FORMAT:
        raise ImportError(f"table.txt has the format {heading['format']}, not {_FORMAT}.")
    return int(heading["api"])


API_VERSION = _read()
"""The last version of which the table has every field. Structs that are made from the table declare this one."""
NEWEST_API = 32
"""The version that the host reports. The table has all that it added for plugins to call."""
OLDEST_API = 23
"""Before this version, a plugin could not run a node."""
CONSTANTS = {name: value for values in ENUMS.values() for name, value in values.items()}

SPARE_SLOTS = 128


def _with_spare_slots(struct: str) -> dict[str, Field]:
    known = len(STRUCTS[struct])
    names = (f"slot {position}" for position in range(known, known + SPARE_SLOTS))
    return STRUCTS[struct] | {name: Field(name, NEWEST_API, "OrtStatus*", ()) for name in names}


FUNCTION_TABLES = {"OrtApiBase": STRUCTS["OrtApiBase"]} | {
    struct: _with_spare_slots(struct) for struct in ("OrtApi", "OrtEpApi", "OrtModelEditorApi")
}
"""The host's tables, with room at their ends for the slots of later versions."""
