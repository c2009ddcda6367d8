"""The tokenizer's routes, in the shape that lm-eval's remote tokenizer reads."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from pydantic import Field

from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Body
from prefixscore._http.threads import in_thread

_LONGEST_TEXT = 1 << 21  # characters; tokenising takes hundreds of bytes for each


class TokenizeBody(Body):
    prompt: Annotated[str, Field(max_length=_LONGEST_TEXT)]
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Annotated[
        list[Annotated[int, Field(ge=0)]], Field(max_length=_LONGEST_TEXT, fail_fast=True)
    ]


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for("openai")

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> dict[str, Any]:
        """A text's token ids. The special tokens that it adds are the opening ones."""
        tokenizer = await catalog.find(body.model).tokenizer()
        [tokens] = await in_thread(tokenizer.encode, [body.prompt])
        tokens = tokenizer.with_bos(tokens) if body.add_special_tokens else tokens
        return {"tokens": tokens.tolist(), "count": len(tokens)}

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> dict[str, str]:
        """The text that token ids spell."""
        hf = (await catalog.find(body.model).tokenizer()).hf
        if (highest := max(body.tokens, default=0)) >= len(hf):
            raise HTTPException(400, f"tokens: {highest} is outside the vocabulary of {len(hf)}")
        text = await in_thread(lambda: hf.decode(body.tokens, clean_up_tokenization_spaces=False))
        return {"prompt": text}

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> dict[str, Any]:
        """The special tokens and the chat template."""
        hf = (await catalog.find(model).tokenizer()).hf
        names = "bos_token", "eos_token", "pad_token", "unk_token", "chat_template"
        return {name: getattr(hf, name) for name in names}

    return router
