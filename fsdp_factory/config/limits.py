"""How large a user's input may be. Each limit is far above real use, and keeps a refusal quick."""

CONFIG_BYTES = 2**20
CONFIG_VALUES = 100_000
"""Of a YAML file, with its aliases written out. Its text is then held to `CONFIG_BYTES` again."""
SECTION_KEYS = 1_000
DEPTH = 32
PATTERN_LENGTH = 1_000
PATTERNS = 20_000

SETTINGS_BYTES = 2**24
"""A model's or an adapter's config, or a cluster report."""
INDEX_BYTES = 2**27
"""A file with an entry for each tensor or each rank."""
INDEX_FILES = 100_000
JSON_VALUES = 4_000_000
ROW_CHARACTERS = 2**26
"""A line of a data file, or a cell."""

TOO_DEEP = f"it nests deeper than the limit of {DEPTH} levels"
