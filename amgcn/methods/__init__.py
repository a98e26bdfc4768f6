"""The built-in models. To add one, write its module and add an entry to `METHODS`."""

#: Maps each model name to its class, as a path relative to `amgcn.methods`. A class is imported
#: on first use, so that `--help` can list the names without importing torch.
METHODS = {
    "deepwalk": "baselines.deepwalk.DeepWalk",
    "line": "baselines.line.Line",
    "chebnet": "baselines.chebnet.ChebNet",
    "gcn": "baselines.gcn.Gcn",
    "knn-gcn": "baselines.gcn.KnnGcn",
    "gat": "baselines.gat.Gat",
    "demonet": "baselines.demonet.DemoNet",
    "mixhop": "baselines.mixhop.MixHop",
    "mlp": "baselines.gcn.Mlp",
    "propagation": "baselines.propagation.LabelPropagation",
    "boosting": "ensemble.standalone.Boosting",
    "trees": "ensemble.standalone.StandaloneTrees",
    "deep": "ensemble.standalone.StandaloneDeep",
    "amgcn": "staged.StagedAmGcn",
    "amgcn-plus": "plus.AmGcnPlus",
    "auto": "ensemble.model.Auto",
}
#: The classes that `--task clustering` selects instead. AM-GCN's is derived from its class above.
CLUSTERING_METHODS = {
    "auto": "clustering.auto.AutoClustering",
    "kmeans": "clustering.baselines.KMeans",
    "leiden": "clustering.baselines.Leiden",
}
#: The models of `--task link-prediction`, besides AM-GCN.
LINK_METHODS = {
    "auto": "links.auto.AutoLinks",
    "gae": "links.baselines.GraphAutoencoder",
    "gcn": "links.baselines.GraphAutoencoder",
    "adamic-adar": "links.baselines.AdamicAdar",
    "similarity": "links.baselines.FeatureSimilarity",
}
