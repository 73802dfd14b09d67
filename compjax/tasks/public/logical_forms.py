"""COGS's logical forms as tags on the sentence, in the scheme of Ontañón et al. (2021)."""

import re

from compjax.errors import InputError, require
from compjax.tasks.tagging import Tagged
from compjax.tasks.vocabulary import Words

_TAGS = ("role", "category", "noun_type", "verb_name")
_NOT_NAMES = ("A", "An", "The", "TV")
_CLAUSE = re.compile(r"(\* )?(\S+(?: \. \S+){0,2}) \( (x _ \d+|\S+)(?: , (x _ \d+|\S+))? \)")


def tag_sentence(tokens: Words, form: str, primitive: bool = False) -> Tagged:
    """Each token's parent, role, category, noun type and verb name; an empty tag means none.

    Raises:
        InputError: If the form does not parse, or refers to something not in the sentence.
    """
    parents, tags = [-1] * len(tokens), {name: [""] * len(tokens) for name in _TAGS}

    def attach(child: int, parent: int, role: str) -> None:
        parents[child], tags["role"][child] = parent, role

    if primitive:
        require(len(tokens) == 1, f"a primitive must be one word, not {len(tokens)}")
        kind = tags["category"][0] = ("PNOUN", "CNOUN", "VERB")[min(form.count("LAMBDA"), 2)]
        tags["verb_name"][0] = tokens[0] if kind == "VERB" else ""
        return Tagged(tokens, parents, tags)

    for i, token in enumerate(tokens):
        if token[0].isupper() and token not in _NOT_NAMES:
            tags["category"][i] = "PNOUN"
    clauses = [_clause(text, tokens) for text in re.split(r" ; | AND ", form)]
    infinitives = {places[-1] for _, name, places in clauses if name[-1] == "xcomp"}
    for definite, name, places in clauses:
        match name, places:
            case [_], [noun]:
                tags["category"][noun] = "CNOUN"
                tags["noun_type"][noun] = "DEF" if definite else "INDEF"
            case [_, "nmod", word], [head, noun] if word in tokens[head:noun]:
                preposition = tokens.index(word, head, noun)
                attach(preposition, head, "PREP")
                attach(noun, preposition, "PP_NOUN")
            case [_, "agent"], [verb, _] if verb in infinitives:
                # The scheme leaves the subject with the main verb, and this one with no category.
                tags["verb_name"][verb] = tokens[verb]
            case [lemma, role], [verb, argument]:
                attach(argument, verb, role)
                tags["category"][verb], tags["verb_name"][verb] = "VERB", lemma
            case _:
                raise InputError(f"the clause {' . '.join(name)!r} does not fit its arguments")
    return Tagged(tokens, parents, tags)


def _clause(text: str, tokens: Words) -> tuple[bool, list[str], list[int]]:
    """Whether it is starred, the parts of its name, and its arguments' positions."""
    match = _CLAUSE.fullmatch(text)
    if match is None:
        raise InputError(f"{text!r} is not a clause of a COGS logical form; repair it")
    places = [_place(argument, tokens) for argument in match.groups()[2:] if argument]
    return bool(match[1]), match[2].split(" . "), places


def _place(argument: str, tokens: Words) -> int:
    if argument.startswith("x _ ") and int(argument[4:]) < len(tokens):
        return int(argument[4:])
    require(tokens.count(argument) == 1, f"{argument!r} does not name one word of the sentence")
    return tokens.index(argument)
