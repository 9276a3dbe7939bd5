"""For finetune.py: from a JSON Lines file of chats to rows of tokens in which only the answers have labels."""

import bisect
import json
import re
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

IGNORED = -100
HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 64
ROLES = ("system", "developer", "user", "assistant", "tool")
FORM = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'


class Document(NamedTuple):
    line: int
    ids: list
    labels: list


def holds_chats(path, text):
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(
        re.match(r'\s*\{\s*"messages"', text)
    )


def stop(path, problems):
    """Exits with the first of the problems, which are by line."""
    shown = [f"{path}, line {line}: {problem}" for line, problem in list(problems.items())[:5]]
    sys.exit("\n".join(shown + [f"and {len(problems) - 5:,} more lines."] * (len(problems) > 5)))


def read_chats(path, text):
    """Each chat by the number of its line."""
    chats, problems = {}, {}
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.removeprefix("\ufeff").strip():
                chats[number] = checked(json.loads(line.removeprefix("\ufeff")))
        except json.JSONDecodeError as error:
            problems[number] = (
                f"not JSON at column {error.colno} ({error.msg}). Each line must be one whole chat."
            )
        except ValueError as error:
            problems[number] = error
    if problems:
        stop(path, problems)
    return chats


def checked(chat):
    messages = chat.get("messages") if isinstance(chat, dict) else None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f"expected a chat such as {FORM}")
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if role not in ROLES:
            raise ValueError(f"message {number} has the role {role!r}. Expected one of {', '.join(ROLES)}.")
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f"message {number} has the weight {message['weight']!r}. Expected 0 or 1.")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(f'message {number} needs a string as its "content", and has {content!r:.60}.')
        if role == "assistant" and not ((content or "").strip() or message.get("tool_calls")):
            raise ValueError(f"message {number} is an empty answer.")
        if content:
            message["content"] = unicodedata.normalize("NFC", content)
    if not answers(messages):
        raise ValueError(
            "the chat has no answer to learn from: an assistant's message after another message."
        )
    return chat


def answers(messages):
    return [
        i for i, one in enumerate(messages) if i and one["role"] == "assistant" and one.get("weight") != 0
    ]


def load_template(config):
    """transformers' tokenizer for the model's files. Only its chat template is used."""
    from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        for name, content in config.files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        template = PreTrainedTokenizerFast.from_pretrained(folder)
    if not template.chat_template:
        sys.exit(f"{config.source} has no chat template. Use a chat model, or give it a chat_template.jinja.")
    return template


def written(template, chat, count, prompting=False):
    """The text of a chat's first messages."""
    return template.apply_chat_template(
        chat["messages"][:count], tools=chat.get("tools"), add_generation_prompt=prompting, tokenize=False
    )


def shared(first, second):
    """The length of what both texts start with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def texts_of(template, chat, ends):
    """The chat as `(text, spans of answers)`. It is several if the template rewrites turns once others follow."""
    texts = []
    for index in answers(chat["messages"]):
        prompt, text = written(template, chat, index, prompting=True), written(template, chat, index + 1)
        # A prompt may also open the model's reasoning, which this answer need not have.
        start = shared(prompt, text)
        if start < shared(prompt, written(template, chat, index)):
            raise ValueError(f"it does not write message {index + 1} as what follows its prompt")
        # Generation stops at the token that ends an answer, before any line break.
        span = start, len(text.rstrip() if text.rstrip().endswith(ends) else text)
        if span[0] >= span[1]:
            raise ValueError(f"it leaves message {index + 1} out")
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, span]))
    return texts


def tokenize_chats(path, chats, template, tokenizer):
    """The documents of all chats, in the file's order."""
    ends = tuple(token.content for token in tokenizer.get_added_tokens_decoder().values())
    documents, problems = [], {}
    for line, chat in chats.items():
        try:
            for text, spans in texts_of(template, chat, ends):
                text.encode()  # Half of an emoji is valid JSON.
                tokens = tokenizer.encode(text, add_special_tokens=False)
                counts = [
                    any(start < last and first < end for start, end in spans)
                    for first, last in tokens.offsets
                ]
                documents.append(Document(line, tokens.ids, np.where(counts, tokens.ids, IGNORED).tolist()))
        except UnicodeError as error:
            problems[line] = f"{error.object[error.start]!r} is half of a character."
        except Exception as error:  # A template is a program, and may raise anything.
            problems[line] = f"the model's chat template cannot write this chat: {error}"
    if problems:
        stop(path, problems)
    return documents


def fitting(path, documents, length, skip_long):
    """The documents of the chats that fit in a row. A cut would part an answer from its question, or from its end."""
    long = {one.line: len(one.ids) for one in documents if len(one.ids) > length}
    if long and not skip_long:
        fix = f"Pass --length {max(long.values())} for the longest chat, or --skip-long."
        stop(
            path,
            {line: f"{size} tokens do not fit in --length {length}. {fix}" for line, size in long.items()},
        )
    if long:
        print(f"Leaving out {len(long):,} chats of more than {length} tokens, from line {min(long)} on.")
    return [one for one in documents if one.line not in long]


def split_chats(documents):
    """The documents to train on, and those of the file's last chats to hold out."""
    lines = sorted({one.line for one in documents})
    if len(lines) < 2:
        sys.exit(f"It takes two chats to train on one and hold one out, and there are {len(lines)} that fit.")
    first = lines[-int(np.clip(len(lines) * HELD_OUT_SHARE, 1, HELD_OUT_MOST))]
    return [one for one in documents if one.line < first], [one for one in documents if one.line >= first]


def pack_chats(documents, length, together=True):
    """Rows of whole documents: the longest first, each in the fullest row that has room. The rest is padding."""
    places, rooms, count = [], [], 0
    for one in sorted(documents, key=lambda one: -len(one.ids)):
        at = bisect.bisect_left(rooms, (len(one.ids), 0))
        room, row = rooms.pop(at) if at < len(rooms) else (length, count)
        places.append((row, length - room, one))
        count = max(count, row + 1)
        if together:
            bisect.insort(rooms, (room - len(one.ids), row))
    ids, positions, mask = np.zeros((3, count, length), np.int32)
    labels = np.full((count, length), IGNORED, np.int32)
    for row, start, one in places:
        end = start + len(one.ids)
        ids[row, start:end], labels[row, start:end] = one.ids, one.labels
        positions[row, start:], mask[row, start:end] = np.arange(length - start), 1
    # The mask keeps the padding out of the balancing loss of a mixture of experts.
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": mask}
