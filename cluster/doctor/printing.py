"""The doctor's report goes out line by line, so that a crash leaves all that came before it."""


def heading(title: str) -> None:
    print(title, flush=True)


def line(label: str, text: str) -> None:
    print(f"  {label:<14} {text}", flush=True)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
