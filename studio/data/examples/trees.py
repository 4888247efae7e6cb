"""Conversations that branch. One path through each is trained."""

from typing import Any

from .. import limits
from ..table import cell_text
from .converters import Converter
from .messages import BadRow, Message, is_blank, parse_cell

Node = dict[str, Any]


class ChatGptConverter(Converter):
    """ChatGPT's export: the branch that was last on the screen."""

    def turns(self) -> list[Message]:
        nodes = _node(parse_cell(self.parts["nodes"], "conversation"))
        at, path = cell_text(self.parts["last"]), list[Node]()
        while at:
            if at not in nodes or len(path) > 3 * limits.MAX_MESSAGES:
                raise BadRow("The conversation's branch is broken, or too long.")
            path.append(_node(nodes[at]))
            at = cell_text(path[-1].get("parent"))
        if len(path) < len(nodes):
            self.remarks.add("Branches that were edited or answered again are not used")
        messages = (_node(node["message"]) for node in reversed(path) if node.get("message"))
        return self._messages([turn for message in messages if (turn := self._turn(message))])

    def _turn(self, message: Node) -> Message | None:
        role, content = _node(message.get("author")).get("role"), _node(message.get("content"))
        if role == "tool" or message.get("recipient") not in (None, "all"):
            raise BadRow("ChatGPT used a tool of its own in it, which the export does not define.")
        if not isinstance(parts := content.get("parts"), list):
            self.remarks.add(
                f'Content of the type "{cell_text(content.get("content_type"))[:40]}" is not used'
            )
            return None
        return None if all(map(is_blank, parts)) else {"role": role, "content": parts}


class ReplyTreeConverter(Converter):
    """OpenAssistant: the best-ranked reply at each step."""

    def turns(self) -> list[Message]:
        turns = []
        replies = [_node(parse_cell(self.parts["root"], "conversation"))]
        while kept := [node for node in replies if _is_kept(node)]:
            if len(replies) > 1:
                self.remarks.add("Only the best-ranked of several replies is used")
            node = min(kept, key=_rank)
            turns.append({"role": node.get("role"), "content": node.get("text")})
            replies = list(map(_node, node["replies"])) if isinstance(node.get("replies"), list) else []
        if len(turns) > 1 and turns[-1]["role"] != "assistant":
            self.remarks.add("A last prompt that has no reply is not used")
            turns.pop()
        return self._messages(turns)


def _node(value: Any) -> Node:
    if not isinstance(value, dict):
        raise BadRow("The conversation is not a tree of messages.")
    return value


def _is_kept(node: Node) -> bool:
    return not node.get("deleted") and node.get("review_result") is not False


def _rank(node: Node) -> float:
    return float(rank) if isinstance(rank := node.get("rank"), int | float) else float("inf")
