"""The trainer's peer: DeepFM in PyTorch, on the fused tables of FBGEMM that TorchRec uses. It imports no ctrmill.

Its tables take row-wise Adagrad and its other weights fused Adam. Its batches are in memory before the clock starts.
"""

import json
import sys
import time
from itertools import pairwise

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

NUMBERS, WARM_UP, BATCHES = 13, 20, 200


class DeepFm(torch.nn.Module):
    def __init__(self, sizes, dim, hidden_units):
        super().__init__()
        # A row holds the embedding and the first-order weight. FBGEMM wants its width to be a multiple of 4.
        self.dim, self.fields = dim, len(sizes)
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            [(size, dim + 4, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.02,
        )
        widths = [NUMBERS + len(sizes) * dim, *hidden_units]
        hidden = [layer for shape in pairwise(widths) for layer in (torch.nn.Linear(*shape), torch.nn.ReLU())]
        self.deep = torch.nn.Sequential(*hidden, torch.nn.Linear(widths[-1], 1))
        self.linear = torch.nn.Linear(NUMBERS, 1)
        self.numeric = torch.nn.Parameter(0.01 * torch.randn(NUMBERS, dim))

    def dense_parameters(self):
        return [*self.deep.parameters(), *self.linear.parameters(), self.numeric]

    def forward(self, ids, offsets, numbers):
        rows = self.tables(ids, offsets).view(len(numbers), self.fields, -1)
        embeddings, first_order, _ = rows.split([self.dim, 1, 3], 2)
        total = embeddings.sum(1) + numbers @ self.numeric
        squares = embeddings.square().sum(1) + numbers.square() @ self.numeric.square()
        second_order = 0.5 * (total.square() - squares).sum(1, keepdim=True)
        deep = self.deep(torch.cat([numbers, embeddings.flatten(1)], 1))
        return (first_order.sum(1) + self.linear(numbers) + second_order + deep)[:, 0]


def main(case):
    settings, sizes, random = case["settings"], np.array(case["sizes"]), np.random.default_rng(0)
    rows = settings["batch_size"]
    model = DeepFm(case["sizes"], settings["embedding_dim"], settings["hidden_units"])
    adam, offsets = torch.optim.Adam(model.dense_parameters(), fused=True), torch.arange(len(sizes) * rows + 1)
    batches = []
    for _ in range(min(case["steps"], BATCHES)):
        ids = (sizes[:, None] ** random.random((len(sizes), rows))).astype(np.int64) - 1  # field by field
        batches.append((torch.from_numpy(ids.ravel()), torch.rand(rows, NUMBERS), (torch.rand(rows) < 0.25).float()))
    for steps in (WARM_UP, case["steps"]):
        began = time.perf_counter()
        for step in range(steps):
            ids, numbers, labels = batches[step % len(batches)]
            torch.nn.functional.binary_cross_entropy_with_logits(model(ids, offsets, numbers), labels).backward()
            adam.step()
            adam.zero_grad()
    print(json.dumps({"milliseconds": 1000 * (time.perf_counter() - began) / case["steps"]}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
