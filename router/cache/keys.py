"""Names a block by all the tokens up to its end. Clients cannot make two keys collide."""

import hashlib


class BlockKeys:
    """The keys of a history's full blocks, each computed once. `tokens` may grow, not change."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens
        # Another kind of hash than a block's, so that no salt can pose as a prefix.
        self._root = hashlib.blake2s(salt.encode()).digest()
        self._keys: list[bytes] = []

    def first(self, blocks: int, block_rows: int) -> list[bytes]:
        keys = self._keys
        while len(keys) < blocks:
            tokens = self._tokens[len(keys) * block_rows : (len(keys) + 1) * block_rows]
            # As text, since a token is an integer of any size.
            named = (keys[-1] if keys else self._root) + repr(tokens).encode()
            keys.append(hashlib.sha256(named).digest())
        return keys[:blocks]
