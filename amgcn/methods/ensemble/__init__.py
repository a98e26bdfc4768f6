"""The model `auto`: an ensemble of diverse members, weighted on the validation nodes.

docs/auto.md describes the members and their inputs.

    inputs, structure   features that need no labels
    label_features      features of the training labels, which exclude each node's own label
    streaming           blockwise, memory-mapped storage of those inputs
    member              the members' base class, and their training and validation targets
    linear              linear members, which train through `lbfgs`
    trees, forest       tree members, on the columns that `table` builds
    ranker              trees that all classes share; it and `trees` train through `boosting`
    perceptron, deep,   neural members, which train through `neural`
    plus
    consistent          a retired member, which saved models may contain
    plan                the choice of members for a dataset
    fitting, ranks      their fit in stages, within a time limit, and on several ranks
    fusion              the members' weights
    serialization       the stored form of members and fusions
    model               the methods that `--model` names
"""
