"""From a client's JSON schema to the one that llguidance enforces."""
