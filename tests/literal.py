"""AM-GCN exactly as the authors' code computes it, with dense features and n × n losses.

It shares no code with the package. The tests use it as the reference, and the benchmarks as the
authors' implementation.
"""

import math

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import nn


def build_propagation(pairs, node_count, symmetric=False):
    """Return the normalised A + I of the undirected edges `pairs`, as a COO tensor."""
    shape = node_count, node_count
    adjacency = sp.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape, dtype=np.float32).tocsr()
    adjacency = adjacency.maximum(adjacency.T) + sp.eye_array(node_count)
    degrees = np.asarray(adjacency.sum(1)).ravel()
    if symmetric:
        scale = sp.diags_array(degrees**-0.5)
        matrix = (scale @ adjacency @ scale).tocoo()
    else:
        matrix = (sp.diags_array(1 / degrees) @ adjacency).tocoo()
    indices = np.vstack([matrix.row, matrix.col])
    values = matrix.data.astype(np.float32)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


class GraphConvolution(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        bound = 1 / math.sqrt(out_features)
        self.weight = nn.Parameter(torch.empty(in_features, out_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_features).uniform_(-bound, bound))

    def forward(self, x, adj):
        return torch.spmm(adj, torch.mm(x, self.weight)) + self.bias


class GCN(nn.Module):
    def __init__(self, layer_class, nfeat, nhid, out, dropout):
        super().__init__()
        self.gc1 = layer_class(nfeat, nhid)
        self.gc2 = layer_class(nhid, out)
        self.dropout = dropout

    def forward(self, x, adj):
        hidden = F.relu(self.gc1(x, adj))
        return self.gc2(F.dropout(hidden, self.dropout, self.training), adj)


class Model(nn.Module):
    """The authors' SFGCN, with the same state dict."""

    def __init__(self, nfeat, nclass, nhid1, nhid2, dropout, layer_class=GraphConvolution):
        super().__init__()
        self.SGCN1 = GCN(layer_class, nfeat, nhid1, nhid2, dropout)
        self.SGCN2 = GCN(layer_class, nfeat, nhid1, nhid2, dropout)
        self.CGCN = GCN(layer_class, nfeat, nhid1, nhid2, dropout)
        self.a = nn.Parameter(nn.init.xavier_uniform_(torch.empty(nhid2, 1), gain=1.414))
        project = nn.Sequential(nn.Linear(nhid2, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
        self.attention = nn.ModuleDict({"project": project})
        self.MLP = nn.Sequential(nn.Linear(nhid2, nclass), nn.LogSoftmax(dim=1))

    def forward(self, x, sadj, fadj):
        emb1 = self.SGCN1(x, sadj)
        com1 = self.CGCN(x, sadj)
        com2 = self.CGCN(x, fadj)
        emb2 = self.SGCN2(x, fadj)
        channels = torch.stack([emb1, emb2, (com1 + com2) / 2], dim=1)
        att = torch.softmax(self.attention["project"](channels), dim=1)
        emb = (att * channels).sum(1)
        return self.MLP(emb), att, emb1, com1, com2, emb2, emb


def compute_consistency(u, v):
    """Return the consistency constraint between the embeddings `u` and `v`."""
    u = F.normalize(u - u.mean(0, keepdim=True), dim=1)
    v = F.normalize(v - v.mean(0, keepdim=True), dim=1)
    return ((u @ u.T - v @ v.T) ** 2).mean()


def compute_hsic(u, v):
    """Return the disparity constraint between the embeddings `u` and `v`."""
    n = len(u)
    centring = torch.eye(n, dtype=u.dtype, device=u.device) - u.new_ones(n, n) / n
    return torch.trace((centring @ (u @ u.T)) @ (centring @ (v @ v.T)))


def compute_loss(
    outputs, labels, train, beta, theta, constraints=(compute_consistency, compute_hsic)
):
    """Return the NLL on the nodes `train` + beta · disparity + theta · consistency."""
    output, _, emb1, com1, com2, emb2, _ = outputs
    consistency_loss, disparity_loss = constraints
    disparity = (disparity_loss(emb1, com1) + disparity_loss(emb2, com2)) / 2
    nll = F.nll_loss(output[train], labels[train])
    return nll + beta * disparity + theta * consistency_loss(com1, com2)


def iterate_epochs(model, optimiser, inputs, labels, train, test, beta, theta, **options):
    """Train without end, yielding (loss, training accuracy, test accuracy, test macro-F1)."""
    from sklearn.metrics import f1_score

    while True:
        optimiser.zero_grad()
        outputs = model.train()(*inputs)
        loss = compute_loss(outputs, labels, train, beta, theta, **options)
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            predicted = model.eval()(*inputs)[0][test].argmax(1).cpu()
        yield (
            loss.item(),
            (outputs[0][train].argmax(1) == labels[train]).double().mean().item(),
            (predicted == labels[test].cpu()).double().mean().item(),
            f1_score(labels[test].cpu(), predicted, average="macro"),
        )
