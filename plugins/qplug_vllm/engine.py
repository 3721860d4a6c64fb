"""Runs vLLM for a session. This is a script for vLLM's interpreter, which need not have qplug.

Each line of standard input names a method of `Engine` and its arguments, in JSON. The result or the error is
a line on the file descriptor that the command names, since vLLM logs to standard output. The script ends when
its input does.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from typing import Any
from unittest import mock

# In nats. Both sides take a softmax of the same logits in FP32.
_TOLERANCE = 1e-3


class Engine:
    def load(self, device: str, arguments: dict[str, Any]) -> dict[str, str]:
        import vllm
        from vllm.platforms import current_platform

        if (built_for := current_platform.device_type) != device:
            raise ValueError(f"it runs on {built_for or 'no device here'}, and --device is {device}")
        self._llm = vllm.LLM(**arguments)
        return {"version": vllm.__version__, "dtype": str(self._llm.llm_engine.model_config.dtype)}

    def score(self, window: list[int], path: str) -> None:
        """Save the logits [length - 1, vocabulary] for each token but the first, in the file `path`.

        vLLM makes a Python object of each log-probability that it returns, which is too slow for a whole
        vocabulary, and even the 2,048 likeliest tokens miss a tenth of a KL. So the logits are copied as the
        model gives them, and checked against the log-probabilities that vLLM returns for the window's tokens.
        """
        import torch

        (model,) = self._llm.apply_model(lambda model: model)
        compute_logits, copies = model.compute_logits, []

        def copy_logits(*args: Any, **kwargs: Any) -> Any:
            logits = compute_logits(*args, **kwargs)
            copies.append(logits.to("cpu", copy=True))
            return logits

        with mock.patch.object(model, "compute_logits", copy_logits):
            (output,) = self._generate([window], max_tokens=1, prompt_logprobs=1)
        rows, tokens = torch.cat(copies), window[1:]
        pairs = zip(output.prompt_logprobs[1:], tokens, strict=True)
        returned = torch.tensor([position[token].logprob for position, token in pairs])
        totals = torch.stack([row.float().logsumexp(0) for row in rows])
        # Beside the prompt's rows are those for the token after it.
        for start in range(len(rows) - len(tokens) + 1):
            places = torch.arange(start, start + len(tokens))
            found = rows[places, tokens] - totals[places]
            if torch.allclose(found, returned, rtol=0, atol=_TOLERANCE, equal_nan=True):
                torch.save(rows[places], path)
                return
        raise ValueError("the model's logits do not give the log-probabilities that vLLM returned")

    def time(self, prompts: list[list[int]], steps: int) -> tuple[float, float]:
        """Return the milliseconds of the prompts and of one step, by the engine's own clock."""
        rows = [output.metrics for output in self._generate(prompts, max_tokens=1 + steps)]
        if len({(row.first_token_ts, row.last_token_ts) for row in rows}) > 1:
            raise ValueError(
                f"its cache does not hold {len(rows)} rows at once; lower --batch or --seq-len, or on a CPU "
                "raise VLLM_CPU_KVCACHE_SPACE"
            )
        start, first, last = (
            min(row.scheduled_ts for row in rows),
            rows[0].first_token_ts,
            rows[0].last_token_ts,
        )
        return 1e3 * (first - start), 1e3 * (last - first) / max(steps, 1)

    def _generate(self, prompts: list[list[int]], **settings: int) -> Any:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **settings)
        return self._llm.generate([{"prompt_token_ids": row} for row in prompts], greedy, use_tqdm=False)


def main() -> None:
    replies = os.fdopen(int(sys.argv[1]), "w", encoding="utf-8")
    os.set_inheritable(replies.fileno(), False)
    engine = Engine()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(engine, method)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
