"""What the endpoint is measured against. Each peer lives in a process of its own and is given token ids."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from modelyard.core.hardware import usable_cpus
from modelyard.serving.config import MAX_REPLIES, GenerationConfig
from modelyard.serving.engines.interface import Capacity
from modelyard.serving.engines.launcher import llama_cpp_parameters
from modelyard.serving.engines.llama_cpp import server_settings

SAMPLING = GenerationConfig()
LONGEST_REPLY = 128


class Peer(Protocol):
    def generate(
        self, prompts: list[list[int]], replies: int, tokens: int | None, fixed: int, greedy: bool
    ) -> int:
        """Answer the prompts at once, and count the tokens. The first `fixed` ids recur in later calls.

        Without `tokens`, each reply ends by itself.
        """


class LlamaCpp:
    """Called in process: no HTTP, no streaming, no tokenizer."""

    def __init__(self, checkpoint: Path) -> None:
        import xllamacpp

        capacity = Capacity(MAX_REPLIES, MAX_REPLIES * 1024)
        settings = server_settings(checkpoint / "model.gguf", capacity, usable_cpus())
        socket = checkpoint.parent / "bare.sock"
        self._server = xllamacpp.Server(llama_cpp_parameters(settings, socket))

    def generate(
        self, prompts: list[list[int]], replies: int, tokens: int | None, fixed: int, greedy: bool
    ) -> int:
        def complete(prompt: list[int]) -> int:
            sampling = {
                "temperature": SAMPLING.effective_temperature,
                "top_k": 1 if greedy else SAMPLING.top_k,
                "top_p": 1,
                "min_p": 0,
            }
            length = {"max_tokens": tokens or LONGEST_REPLY, "ignore_eos": tokens is not None}
            answer = self._server.handle_completions({"prompt": prompt, "n": replies, **length, **sampling})
            if tokens is None:
                return int(answer["usage"]["completion_tokens"])
            assert [choice["finish_reason"] for choice in answer["choices"]] == ["length"] * replies
            return replies * tokens

        with ThreadPoolExecutor(len(prompts)) as clients:
            return sum(clients.map(complete, prompts))


class CTranslate2:
    """Concurrent prompts come as one ready batch, and a chat's system prompt is cached: its best case.

    `workers` divide the cores and the batch among them. On some machines that beats several threads on one batch.
    """

    def __init__(self, folder: Path, workers: int = 1) -> None:
        import ctranslate2
        from tokenizers import Tokenizer

        self._generator = ctranslate2.Generator(
            str(folder), compute_type="int8", inter_threads=workers, intra_threads=usable_cpus() // workers
        )
        self._workers = workers
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @staticmethod
    def convert(model: Path, folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(model), copy_files=["tokenizer.json"]).convert(
            str(folder), quantization="int8"
        )

    def generate(
        self, prompts: list[list[int]], replies: int, tokens: int | None, fixed: int, greedy: bool
    ) -> int:
        texts = [[self._tokenizer.id_to_token(id) for id in prompt] for prompt in prompts]
        results = self._generator.generate_batch(
            [text[fixed:] for text in texts],
            static_prompt=texts[0][:fixed] or None,
            max_batch_size=-(-len(prompts) // self._workers),
            num_hypotheses=replies,
            max_length=tokens or LONGEST_REPLY,
            min_length=tokens or 0,
            include_prompt_in_result=False,
            sampling_topk=1 if greedy else SAMPLING.top_k,
            sampling_temperature=SAMPLING.effective_temperature,
        )
        return sum(len(reply) for result in results for reply in result.sequences_ids)


class Transformers:
    """`generate` in float32. Concurrent prompts come as one ready batch."""

    def __init__(self, model: Path) -> None:
        import torch
        import transformers

        torch.set_num_threads(usable_cpus())
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(
        self, prompts: list[list[int]], replies: int, tokens: int | None, fixed: int, greedy: bool
    ) -> int:
        import torch

        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        sequences = self._model.generate(
            ids,
            attention_mask=torch.tensor(
                [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
            ),
            do_sample=True,
            temperature=SAMPLING.effective_temperature,
            top_k=1 if greedy else SAMPLING.top_k,
            num_return_sequences=replies,
            max_new_tokens=tokens or LONGEST_REPLY,
            min_new_tokens=tokens,
        )
        return int(sequences[:, ids.shape[1] :].numel())


def write_reward_model(distilgpt2: Path, folder: Path) -> None:
    """distilgpt2 with an untrained head, which costs what a trained one does."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(distilgpt2, num_labels=1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(distilgpt2).save_pretrained(folder)
