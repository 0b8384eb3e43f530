"""The server's side of reinforcement learning: sample, score, and take new weights.

export PACELINE_API_KEY=secret PACELINE_ADMIN_KEY=other-secret
paceline serve MODEL_FOLDER --enable-training-routes
python examples/rl_loop.py MODEL_FOLDER NEW_FOLDER

If the server has --enable-return-routed-experts, which needs a model with experts, they are shown.
"""

import argparse
import base64
import io
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import numpy as np
from safetensors.torch import load_file, save_file

PROMPTS = ["The capital of France is", "Two plus two makes"]
POLICY = {"temperature": 0.8, "top_p": 0.95, "logprobs_mode": "processed_logprobs"}


class Refused(Exception):
    """The server's own words, and the field that it blames."""

    def __init__(self, answer: HTTPError) -> None:
        text = answer.read().decode(errors="replace")
        body = json.loads(text) if answer.headers.get_content_subtype() == "json" else {}
        error = body.get("error", body)  # a reload's failure is not nested
        super().__init__(f"{answer.url} answered {answer.code}: {error.get('message', text)}")
        self.field = error.get("param")


def post(url: str, **body: Any) -> Any:
    """The APIs take the admin key too."""
    headers = {"Authorization": f"Bearer {os.environ['PACELINE_ADMIN_KEY'].strip()}"}
    headers["Content-Type"] = "application/json"
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers)) as answer:
            return json.load(answer)
    except HTTPError as error:
        raise Refused(error) from None


def returns_experts(url: str) -> bool:
    try:
        post(url, prompt=PROMPTS[0], max_tokens=1, return_routed_experts=True)
    except Refused as error:
        if error.field != "return_routed_experts":
            raise
        return False
    return True


def score(url: str, prompt: list[int], reply: list[int]) -> list[float]:
    answer = post(url, prompt=prompt + reply, max_tokens=1, prompt_logprobs=0, **POLICY)
    entries = answer["choices"][0]["prompt_logprobs"][len(prompt) :]
    return [entry[str(token)]["logprob"] for token, entry in zip(reply, entries, strict=True)]


def roll_out(server: str) -> None:
    url = f"{server}/v1/completions"
    wanted = {
        "logprobs": 0,
        "return_token_ids": True,
        "return_routed_experts": returns_experts(url),
    }
    answer = post(url, prompt=PROMPTS, n=2, seed=1, max_tokens=16, **wanted, **POLICY)
    print("fingerprint", answer["system_fingerprint"])
    for choice in answer["choices"]:
        logprobs = choice["logprobs"]["token_logprobs"]
        assert score(url, choice["prompt_token_ids"], choice["token_ids"]) == logprobs
        shown = f"  {choice['text']!a}: seed {choice['seed']}, logprob {sum(logprobs):.3f}"
        if routed_experts := choice.get("routed_experts"):
            array = np.load(io.BytesIO(base64.b64decode(routed_experts)))
            shown += f", experts {array.shape}"
        print(shown)


def train(old: Path, new: Path) -> None:
    """In place of an optimiser's step, it scales the norms."""
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in old.glob("*.safetensors"):
        tensors = load_file(shard)
        tensors |= {name: each * 1.05 for name, each in tensors.items() if "norm" in name}
        save_file(tensors, new / shard.name, {"format": "pt"})


def take_a_step(server: str, old: Path, new: Path) -> None:
    roll_out(server)
    post(f"{server}/pause?mode=keep")
    try:
        train(old, new)
        post(f"{server}/update_weights_from_disk", model_path=str(new.resolve()))
    finally:
        post(f"{server}/resume")
    roll_out(server)


def main() -> None:
    parser = argparse.ArgumentParser(description="Samples, scores, and reloads changed weights.")
    parser.add_argument("model", type=Path, help="the folder that the server was started on")
    parser.add_argument("new", type=Path, help="a folder to make for the changed weights")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    if not os.environ.get("PACELINE_ADMIN_KEY"):
        parser.error("set PACELINE_ADMIN_KEY to the server's admin key")
    try:
        take_a_step(arguments.url, arguments.model, arguments.new)
    except URLError as error:
        sys.exit(f"error: no answer from {arguments.url}: {error.reason}")
    except (Refused, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
