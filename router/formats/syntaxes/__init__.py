"""Ways to write a call that several families share, or that are long: readers and grammars."""
