"""What the APIs share whose reply is one turn of ordered parts: Responses and Messages."""
