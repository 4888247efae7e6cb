"""Stands in for vLLM beneath TRL's own code: as a library, and, when run, as a server."""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


class LLM:
    """A second copy of the model, which knows only the weights that it is sent."""

    def __init__(self, model, max_model_len, gpu_memory_utilization, **_):
        from transformers import AutoModelForCausalLM

        assert 0 < gpu_memory_utilization < 1
        self._model, self._longest = (
            AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
            max_model_len,
        )
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

    def load_weights(self, weights):
        for name, weight in weights:
            self._model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm):
        return [self._answer(prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    def _answer(self, prompt, sampling):
        import torch

        assert len(prompt) + sampling.max_tokens <= self._longest
        ids, scores = [], []
        while len(ids) < sampling.max_tokens and not set(ids) & set(sampling.stop_token_ids):
            logits = self._model(torch.tensor([prompt + ids]), logits_to_keep=1).logits[0, -1]
            chances = (logits / sampling.temperature).log_softmax(-1)
            ids.append(torch.multinomial(chances.exp(), 1).item())
            scores.append({ids[-1]: SimpleNamespace(logprob=chances[ids[-1]].item(), rank=1)})
        return SimpleNamespace(
            prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=scores)]
        )


def install():
    """Also writes down how far vLLM's scores are from the trained model's, which shows stale weights."""
    from trl.generation import vllm_generation

    from tuneloft.planning import search
    from tuneloft.worker.train.grpo import GrpoTrainer

    vars(vllm_generation).update(LLM=LLM, SamplingParams=SimpleNamespace, is_vllm_available=lambda **_: True)
    search._obstacle_to_vllm = lambda *_: None
    measure = GrpoTrainer._measure_sample

    def with_the_gap(self):
        return {**measure(self), "gap": self._metrics["train"]["sampling/sampling_logp_difference/max"][-1]}

    GrpoTrainer._measure_sample = with_the_gap


class Handler(BaseHTTPRequestHandler):
    asked = 0

    def do_GET(self):
        Handler.asked += 1
        self.send_response(503 if Handler.asked < 2 else 200)
        self.end_headers()
        about = {"pid": os.getpid(), "host": self.server.server_address[0], "environment": dict(os.environ)}
        self.wfile.write(json.dumps(about).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--fail", action="store_true")
    arguments = parser.parse_args()
    if arguments.fail:
        sys.exit(3)
    HTTPServer((arguments.host, arguments.port), Handler).serve_forever()
