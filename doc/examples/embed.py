"""Embed paragraphs.jsonl into embeddings/. After any failure, run it again."""

import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import rowmark

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embed:
    def __init__(self, gpu=False):  # Runs once in each worker.
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(128)
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Ray starts one worker for each CPU.
        weights = hf_hub_download(MODEL, "onnx/model.onnx")
        provider = "CUDAExecutionProvider" if gpu else "CPUExecutionProvider"
        self.model = onnxruntime.InferenceSession(weights, options, providers=[provider])
        if provider not in self.model.get_providers():
            raise RuntimeError(f"onnxruntime has no {provider}. Install onnxruntime-gpu and CUDA.")

    def __call__(self, batch):
        encoded = self.tokenizer.encode_batch(list(batch["text"]))
        ids = np.array([text.ids for text in encoded])
        mask = np.array([text.attention_mask for text in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        tokens = self.model.run(None, inputs)[0]
        vectors = (tokens * mask[..., None]).sum(axis=1, dtype=np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return {**batch, "embedding": vectors}


def main(model=Embed, gpu=False):
    return rowmark.run(
        "paragraphs.jsonl",
        model,
        "embeddings",
        config=rowmark.CheckpointConfig(version=MODEL, commit_interval_s=2),
        batch_size=16,
        fn_constructor_kwargs={"gpu": True} if gpu else None,
        num_gpus=1 if gpu else None,
    )


if __name__ == "__main__":
    print(main(gpu="--gpu" in sys.argv))
