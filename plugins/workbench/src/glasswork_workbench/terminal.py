"""Writing to the terminal, in the command line's own words."""

import re
import sys
from collections.abc import Collection

COMMANDS = {
    "list": "List the installed methods.",
    "fit": "Fit a new model on data.",
    "explain": "Explain a model on data.",
    "edit": "Repair a model, or make it intervenable.",
    "run": "Run the steps of a pipeline file.",
    "report": "Write one HTML report of saved results.",
    "serve": "Open a page on which to correct a model and browse results.",
}

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CALL = re.compile(r"gw\.(?:Data|wrap|load)\([^()]*?(\w+)=(?:[^()]|\([^()]*\))*\)")
_KEYWORD = re.compile(r"(?<![\w'\"-])(\w+)=(?=[\s.,;]|$)")
_PHRASES = {
    "to gw.wrap, as": "as",
    "give gw.wrap a ": "give a ",
    "Drop it from x.": "Leave it out with --drop.",
    "Convert it to numbers or drop it.": "Convert it to numbers, or leave it out with --drop.",
    "use, say, .dt.days.": "name the column of start dates with --since.",
    "say so with .astype('category').": "give the column as --categorical.",
    " For an array of labels, use .astype(str).": "",
    "Build one and pass it:": "Name the model that it was made from with",
    "Wrap the module as before and pass it:": "Give the same --preprocess, and",
}
_ADVICE = {
    "event must be": "Say which value is the event with --event-value.",
    "holds texts or images": "For plain numbers from images, give --pixels.",
    "shapes cannot be multiplied": "If it takes other columns, name them in its order with --x.",
}


def say(text: str) -> None:
    """Print a line. Text from a file cannot steer the terminal."""
    print(_CONTROL.sub("?", text), flush=True)


def complain(message: str) -> None:
    """Print a mistake, as one line."""
    print("glasswork:", _CONTROL.sub("?", " ".join(message.split())), file=sys.stderr)


def flag(name: str) -> str:
    """Spell a setting as an option."""
    return "--" + name.replace("_", "-")


def reworded(message: str, options: Collection[str]) -> str:
    """Turn the advice in a message, which is meant for Python, into the options that there are."""
    for pattern in (_CALL, _KEYWORD):
        message = pattern.sub(lambda m: flag(m[1]) if flag(m[1]) in options else m[0], message)
    for python, ours in _PHRASES.items():
        message = message.replace(python, ours)
    return " ".join([message, *(advice for sign, advice in _ADVICE.items() if sign in message)])
