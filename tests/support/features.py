"""Draws requests that mix every feature, for the tiny checkpoints' vocabulary."""

import json

from tests.checkpoints import EOS, VOCAB_SIZE

THINK, END_THINK, CALL, END_CALL = range(VOCAB_SIZE - 4, VOCAB_SIZE)
NEWLINE = 200
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "items": {"type": "array", "items": {"enum": [1, 22, "three"]}, "maxItems": 3},
        "done": {"type": "boolean"},
    },
    "required": ["name", "items", "done"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/unit"},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": "weather", "description": "A forecast.", "parameters": WEATHER}, {"name": "now"}]
STRUCTURED_OUTPUTS = [
    {"json_schema": json.dumps(SCHEMA)},
    {"json_object": True},
    {"regex": "(the [a-z]{2,9} is (blue|green), ){1,4}"},
    {"regex": "[a-z ]*"},
    {"choice": ["one", "one two", "the quick brown fox", "é🦊"]},
    {"grammar": 'start: "(" (start | WORD) ("," start)* ")"\nWORD: /[a-z]+/'},
]


def draw_request(rng):
    def sometimes(chance=0.3):
        return rng.random() < chance

    prompt = rng.choices(range(2, THINK), k=rng.choice([1, 3, 15, 17, 40]))
    prompt += rng.choice([[], [], [THINK], [THINK, END_THINK], [CALL, 9, END_CALL, 9]])
    options = {"max_tokens": rng.choice([1, 9, 30, 60]), "seed": rng.randrange(-(2**63), 2**63)}
    options["temperature"] = rng.choice([0, 0, 0, 0.4, 1, 1.7])
    # The bias makes a random model repeat itself, end, think and call tools.
    favourites = [EOS, THINK, END_THINK, CALL, END_CALL, NEWLINE, *rng.sample(range(2, THINK), 4)]
    choices = {
        "top_k": [1, 3, 50],
        "top_p": [0.05, 0.5, 0.95],
        "min_p": [0.02, 0.5],
        "n": [2, 3],
        "logit_bias": [{token: rng.choice([-3, 2, 4, 6]) for token in favourites}] * 3
        + [dict.fromkeys(range(2, 200), -1.5)],
        "repetition_penalty": [0.7, 1.3],
        "presence_penalty": [-1.5, 0.6],
        "frequency_penalty": [-0.2, 1.5],
        "penalize_since_tool_call": [True],
        "logprobs": [0, 3, 20],
        "prompt_logprobs": [0, 2],
        "min_tokens": [rng.randint(1, options["max_tokens"])],
        "thinking_token_budget": [0, 1, 5],
        "require_tool_call": [True, False],
        "ignore_eos": [True],
        "stop": [["e ", "th"], ["o"]],
        "stop_token_ids": [favourites[-2:]],
        "max_drafts": [0, 2, 5],
    }
    often = rng.choice([0.1, 0.3, 0.5])
    options |= {name: rng.choice(values) for name, values in choices.items() if sometimes(often)}
    if sometimes(0.4):
        options |= rng.choice(STRUCTURED_OUTPUTS)
    return prompt, options
