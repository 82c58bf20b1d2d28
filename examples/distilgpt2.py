"""Greedy text from the pretrained distilgpt2 under `torch.compile`, checked against eager.

python examples/distilgpt2.py ["a prompt"]

It needs `transformers`, and downloads the model (350 MB) from Hugging Face.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser

NAME = "distilbert/distilgpt2"
PROMPT = sys.argv[1] if len(sys.argv) > 1 else "The best way to make a program faster is"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 16 if DEVICE == "cuda" else 4  # the simulator takes seconds to read all the weights

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE)
prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)
settings = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
expected = model.generate(**prompt, **settings)

# `generate` calls `forward`. Without a GPU, the kernels run on the simulator.
options = {"strict": True, "simulate": DEVICE == "cpu"}
model.forward = torch.compile(model.forward, backend="fuser", options=options)
tokens = model.generate(**prompt, **settings)

print(tokenizer.decode(tokens[0]))
assert torch.equal(tokens, expected), f"eager gives: {tokenizer.decode(expected[0])}"
print(f"These are eager's tokens. fuser compiled {fuser.stats().compiles} regions.")
