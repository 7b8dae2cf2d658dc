"""What the messages about memory and disk space share."""

OUT_OF_MEMORY = "Use a smaller quantization, a shorter context or fewer sequences at once."


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
