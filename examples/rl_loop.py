"""The server's side of reinforcement learning: sample, score, and take new weights.

export VLLM_API_KEY=secret
paceline serve MODEL_FOLDER --enable-training-routes --enable-return-routed-experts
python examples/rl_loop.py MODEL_FOLDER NEW_FOLDER
"""

import argparse
import base64
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
from safetensors.torch import load_file, save_file

PROMPTS = ["The capital of France is", "Two plus two makes"]
POLICY = {"temperature": 0.8, "top_p": 0.95, "logprobs_mode": "processed_logprobs"}


def post(url: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['VLLM_API_KEY']}"}
    headers["Content-Type"] = "application/json"
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as answer:
        return json.load(answer)


def score(url: str, prompt: list[int], reply: list[int]) -> list[float]:
    answer = post(url, prompt=prompt + reply, max_tokens=1, prompt_logprobs=0, **POLICY)
    entries = answer["choices"][0]["prompt_logprobs"][len(prompt) :]
    return [entry[str(token)]["logprob"] for token, entry in zip(reply, entries, strict=True)]


def roll_out(server: str) -> None:
    url = f"{server}/v1/completions"
    wanted = {"logprobs": 0, "return_token_ids": True, "return_routed_experts": True}
    answer = post(url, prompt=PROMPTS, n=2, seed=1, max_tokens=16, **wanted, **POLICY)
    print("fingerprint", answer["system_fingerprint"])
    for choice in answer["choices"]:
        logprobs = choice["logprobs"]["token_logprobs"]
        assert score(url, choice["prompt_token_ids"], choice["token_ids"]) == logprobs
        experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        print(f"  {choice['text']!a}: logprob {sum(logprobs):.3f}, experts {experts.shape}")


def train(old: Path, new: Path) -> None:
    """In place of an optimiser's step, it scales the norms."""
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in old.glob("*.safetensors"):
        tensors = load_file(shard)
        tensors |= {name: each * 1.05 for name, each in tensors.items() if "norm" in name}
        save_file(tensors, new / shard.name, {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description="Samples, scores, and reloads changed weights.")
    parser.add_argument("model", type=Path, help="the folder that the server was started on")
    parser.add_argument("new", type=Path, help="a folder to make for the changed weights")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    server = arguments.url
    roll_out(server)
    post(f"{server}/pause?mode=keep")
    try:
        train(arguments.model, arguments.new)
        post(f"{server}/update_weights_from_disk", model_path=str(arguments.new.resolve()))
    finally:
        post(f"{server}/resume")
    roll_out(server)


if __name__ == "__main__":
    main()
