"""A grammar that gives, from one tree, English, Japanese, a logical form and syntactic labels."""

from compjax.tasks.grammar.corpus import Pattern, make_corpus
from compjax.tasks.grammar.labels import syntax_labels
from compjax.tasks.grammar.pcfg import Grammar, Rule
from compjax.tasks.grammar.readings import english, japanese, logical_form
from compjax.tasks.grammar.rules import english_grammar
from compjax.tasks.grammar.sampler import sample_trees
from compjax.tasks.grammar.task import grammar_corpus
from compjax.tasks.public.aligned import read_labels

__all__ = [
    "Grammar",
    "Pattern",
    "Rule",
    "english",
    "english_grammar",
    "grammar_corpus",
    "japanese",
    "logical_form",
    "make_corpus",
    "read_labels",
    "sample_trees",
    "syntax_labels",
]
