"""Greedy text from a pretrained model with a static cache, and its tokens a second.

python examples/generate.py [model] ["a prompt"]

It needs `transformers` and a GPU, and downloads the model from Hugging Face.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = sys.argv[2] if len(sys.argv) > 2 else "The best way to make a program faster is"
TOKENS = 128

if not torch.cuda.is_available():
    sys.exit("This example times a GPU. examples/distilgpt2.py runs without one.")

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).cuda()
prompt = tokenizer(PROMPT, return_tensors="pt").to("cuda")
settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
compiled = {"cache_implementation": "static", "compile_config": CompileConfig(backend="fuser")}

for name, recipe in (("eager", {}), ("fuser", compiled)):
    model.generate(**prompt, **settings, **recipe)  # compiles, and captures the CUDA graph
    start = time.perf_counter()
    text = tokenizer.decode(model.generate(**prompt, **settings, **recipe)[0])
    print(f"{name}: {TOKENS / (time.perf_counter() - start):.0f} tokens a second\n{text}\n")
