"""The constants of the GGUF container, and the version of what `convert` puts into it."""

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

STRING = 8
ARRAY = 9
NUMBER_FORMATS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?",
    10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
"""The other value types, in the notation that `struct` and NumPy share."""

FORMAT_VERSION_KEY = "inferloom.format_version"
FORMAT_VERSION = 1
