"""A plain transformers training script, for the benchmarks beside it to dry-run. It takes a model's folder."""

import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for ids in torch.utils.data.DataLoader(torch.randint(1000, (1000, 2048)), batch_size=2):
    ids = ids.cuda()
    outputs = model(input_ids=ids, labels=ids, use_cache=False)
    outputs.loss.backward()
    del outputs
    optimizer.step()
    optimizer.zero_grad()
