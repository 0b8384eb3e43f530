"""A regular package, or any installed package named `tests` would hide this folder."""
