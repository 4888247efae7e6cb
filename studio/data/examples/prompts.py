"""Telling a table of prompts alone from one of prose. Learnt as text, it would teach a model to ask."""

import re
from collections.abc import Sequence

ONLY_PROMPTS = (
    "These are prompts with no answers. Have a teacher write the answers (`tuneloft data generate`), or set "
    "`task: grpo` to learn from rewards. `task: text` would teach the model to write such prompts."
)
_QUESTION_MARKS = ("?", "？", "؟")
_REQUEST = re.compile(
    r"(please )?(write|explain|describe|summari[sz]e|list|give|tell|translate|generate|create|compose|suggest"
    r"|rewrite|classify|compare|calculate|solve|name|define|draft|provide|identify|convert"
    r"|show me|help me)\s",
    re.IGNORECASE,
)
_FEWEST, _SHARE, _LONGEST = 2, 0.7, 2000


def look_like_prompts(texts: Sequence[str]) -> bool:
    """Whether most are questions or requests. One that holds its answer ends otherwise."""
    asking = [
        text
        for text in map(str.strip, texts)
        if len(text) < _LONGEST
        and (text.endswith(_QUESTION_MARKS) or (_REQUEST.match(text) and "\n" not in text))
    ]
    return len(asking) >= max(_FEWEST, _SHARE * len(texts))
