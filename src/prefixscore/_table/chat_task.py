"""The options of every task that uses a chat template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefixscore._errors import UsageError, first_line
from prefixscore._model import Model
from prefixscore._options import flag, option
from prefixscore._table.task import Prepared, Task
from prefixscore._text.chat import Chat

TOOLS = "tools"
"""The column that goes to the template under that name."""

_SET_BY_US = {"messages", "conversation", "tools", "chat_template", "tokenize"}
_SET_BY_US |= {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}


@dataclass(frozen=True, kw_only=True)
class ChatTask(Task[Prepared]):
    system: str | None = option(None, help="A system message to put first.")
    chat_options: Mapping[str, Any] | None = option(
        None, help="A variable for the chat template, such as enable_thinking=true. Repeatable."
    )
    chat_template: str | None = option(None, help="A Jinja template in place of the model's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if taken := _SET_BY_US.intersection(self.chat_options or ()):
            raise UsageError(f"--chat-option cannot set {min(taken)}")

    def identity(self) -> dict[str, Any]:
        options = json.loads(json.dumps(self.chat_options or None, default=str))
        return super().identity() | {"chat_options": options}

    def _chat(self, model: Model) -> Chat:
        return model.chat(self.chat_template, self.system, self.chat_options or {})

    def _has_template(self, model: Model) -> bool:
        return bool(self.chat_template or model.tokenizer.hf.chat_template)

    def _check_template(self, model: Model, needed_by: str = "--chat") -> None:
        if not self._has_template(model):
            name = model.tokenizer.hf.name_or_path or "the tokenizer"
            raise UsageError(
                f"{needed_by} needs a chat template, and {name} has none; --chat-template names one"
            )
        if self.chat_template:
            if "{" not in self.chat_template:
                raise UsageError(
                    "the chat template has no Jinja in it; give its text, not its name"
                )
            from jinja2 import TemplateSyntaxError

            try:
                model.tokenizer.hf.apply_chat_template([{}], chat_template=self.chat_template)
            except TemplateSyntaxError as error:
                cause = f"line {error.lineno}: {first_line(error)}"
                raise UsageError(f"--chat-template is not valid Jinja: {cause}") from error
            except Exception:  # it compiles, and real messages may suit it
                return

    def _chat_flags(self, *others: str) -> list[str]:
        """Those of the flags that mean something only in a chat which are set."""
        names = "system", "chat_options", "chat_template", *others
        return [flag(name).replace("options", "option") for name in names if getattr(self, name)]
