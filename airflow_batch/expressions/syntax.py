"""The dialect's grammar: jmespath's lexer and parser, with literals, arithmetic, `$` and `{{ }}` added."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn

from jmespath import exceptions, lexer, parser

from airflow_batch.errors import BatchError
from airflow_batch.expressions.errors import ExpressionLimitError, ExpressionSyntaxError, pointing
from airflow_batch.values import copy_json, decode, to_text

_OPERATORS = {"and": "&&", "or": "||", "in": "contains(list, value)", "is": "== or !=", "if": "if(test, a, b)"}
"""Other languages' operators, and ours."""

MAX_LENGTH = 100_000
"""The most characters in one expression."""
MAX_DEPTH = 100
"""How deeply the operations of an expression may nest."""

Node = dict[str, Any]
Token = dict[str, Any]

_KEYWORDS = {"true": True, "false": False, "null": None}
_OPERAND_ENDS = {"unquoted_identifier", "quoted_identifier", "literal", "number", "current", "root", "star", "flatten"}
_OPERAND_ENDS |= {"rbracket", "rparen", "rbrace"}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_STAGE_ID = re.compile(r"[\w-]+", re.ASCII)
_HYPHENATED = re.compile(r"\w+(-\w+)+", re.ASCII)
_TEMPLATE = re.compile(r"\{\{([^{}]+)\}\}")
_SPELLINGS = {"rbracket": "]", "rparen": ")", "rbrace": "}", "comma": ",", "colon": ":", "star": "*"}

# The hooks for subclasses are private, and so are missing from jmespath's type stubs.
_BaseLexer: Any = lexer.Lexer
_BaseParser: Any = parser.Parser


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ExpressionLimitError(f"The expression or template is nested more than {MAX_DEPTH} levels deep.")


class _Lexer(_BaseLexer):  # type: ignore[misc]
    SIMPLE_TOKENS: ClassVar = _BaseLexer.SIMPLE_TOKENS | {"$": "root", "+": "plus", "-": "minus"}
    SIMPLE_TOKENS.update({"/": "times", "%": "times"})

    def __init__(self, text: str, start: int, id_roots: tuple[str, ...] = ("stages",)) -> None:
        self._expression = self._chars = text
        self._id_roots = id_roots
        self._position, self._length = start, len(text)
        self._current = text[start : start + 1] or None

    def _initialize_for_expression(self, expression: str) -> None:
        """Done by the constructor, which can start in the middle of a text."""

    def tokens(self, in_template: bool) -> list[Token]:
        """The tokens up to the end of the text or, in a template, up to its first closing brace."""
        tokens: list[Token] = []
        braces = 0
        for token in self._checked_tokens():
            if tokens and token["start"] < tokens[-1].get("joined_until", 0):
                continue
            tokens.append(self._in_context(token, tokens))
            braces += (token["type"] == "lbrace") - (token["type"] == "rbrace")
            if in_template and braces < 0:
                break
        return tokens

    def _checked_tokens(self) -> Iterator[Token]:
        start = self._position
        try:
            for token in self.tokenize(self._expression):
                if token["start"] - start > MAX_LENGTH:
                    break
                if token["type"] in ("literal", "quoted_identifier"):
                    copy_json(token["value"])
                yield token
            else:
                return
        except exceptions.LexerError as error:
            hint = " To compare, write ==." if error.lexer_value == "=" else ""
            self._fail(f"{error.message[:80]}.{hint}", error.lexer_position)
        except (BatchError, ValueError, RecursionError) as error:
            self._fail(f"This literal cannot be used: {error}", self._position)
        raise ExpressionLimitError(f"The expression is longer than {MAX_LENGTH:,} characters.")

    def _in_context(self, token: Token, before: list[Token]) -> Token:
        """Tells apart what only its neighbours can, and joins what jmespath reads as several tokens."""
        kind, start, text = token["type"], token["start"], self._expression
        after_operand = bool(before) and before[-1]["type"] in _OPERAND_ENDS
        if _expects_stage_id(before, self._id_roots) and (match := _STAGE_ID.match(text, start)):
            return {**token, "type": "unquoted_identifier", "value": match[0], "joined_until": match.end()}
        if kind == "unquoted_identifier" and (match := _HYPHENATED.match(text, start)):
            spaced = match[0].replace("-", " - ")
            self._fail(f'{match[0]} is ambiguous. Write {spaced} to subtract, or "{match[0]}" for a field.', start)
        if kind == "star" and after_operand:
            return {**token, "type": "times"}
        if (kind == "number" or (kind == "minus" and not after_operand)) and (match := _NUMBER.match(text, start)):
            try:
                number = decode(match[0]) if match[1] or match[2] else int(match[0])
            except ValueError:
                self._fail("This is not a number that JSON can hold.", start)
            kind = "number" if type(number) is int else "literal"
            return {**token, "type": kind, "value": number, "joined_until": match.end()}
        return token

    def _fail(self, message: str, position: int) -> NoReturn:
        raise ExpressionSyntaxError(pointing(message, self._expression, position)) from None


def _expects_stage_id(before: list[Token], roots: tuple[str, ...]) -> bool:
    if len(before) < 2 or before[-1]["type"] != "dot" or before[-2]["value"] not in roots:
        return False
    return len(before) < 4 or before[-3]["type"] != "dot" or before[-4]["type"] in ("root", "current")


def _node(kind: str, *children: Node, value: Any = None) -> Node:
    return {"type": kind, "children": list(children), "value": value}


class _Parser(_BaseParser):  # type: ignore[misc]
    BINDING_POWER: ClassVar = _BaseParser.BINDING_POWER | {"root": 0, "plus": 6, "minus": 6, "times": 7}
    _PREFIX_POWER = 8

    def __init__(self, text: str, tokens: list[Token], in_template: bool) -> None:
        self._text, self._in_template = text, in_template
        # jmespath looks ahead, and steps, past the last token.
        self._tokens = tokens + [{"type": "eof", "value": "", "start": len(text)}] * 2
        self._index = self._depth = 0

    def until(self, closer: str) -> Node:
        node = self._expression()
        if self._current_token() != closer:
            self._error_led_token(self._lookahead_token(0))
        return node

    def _expression(self, binding_power: int = 0) -> Node:
        self._depth += 1
        check_depth(self._depth)
        node: Node = super()._expression(binding_power)
        self._depth -= 1
        return node

    def _token_nud_unquoted_identifier(self, token: Token) -> Node:
        if token["value"] in _KEYWORDS and self._lookahead(-2) != "dot":
            return _node("literal", value=_KEYWORDS[token["value"]])
        return self._field(token, "bare")

    def _field(self, token: Token, spelling: str) -> Node:
        """See `Tree.spelling`."""
        if self._lookahead(-2) == "dot":
            spelling = "explicit" if self._lookahead(-3) == "current" else ""
        return _node("field", value=token["value"]) | {"spelling": spelling}

    def _token_nud_literal(self, token: Token) -> Node:
        self._refuse_quoted_template(token)
        return _node("literal", value=token["value"])

    _token_nud_number = _token_nud_literal

    def _token_nud_quoted_identifier(self, token: Token) -> Any:
        self._refuse_quoted_template(token)
        if self._current_token() == "lparen":
            self._fail("A function's name takes no quotes.", token)
        return self._field(token, "quoted")

    def _refuse_quoted_template(self, token: Token) -> None:
        if not self._in_template and (match := _TEMPLATE.search(text := to_text(token["value"]))):
            pieces = [f"'{text[: match.start()]}'", match[0], f"'{text[match.end() :]}'"]
            spelling = match[0] if match[0] == text else f"concat({', '.join(p for p in pieces if len(p) > 2)})"
            self._fail(f"A template stands for a value, so it takes no quotes. Write {spelling}.", token)

    def _token_nud_root(self, token: Token) -> Node:
        return _node("root")

    def _token_nud_minus(self, token: Token) -> Node:
        return _node("arithmetic", self._expression(self._PREFIX_POWER), value="negate")

    def _token_nud_not(self, token: Token) -> Node:
        # jmespath reads `!item.flag` as `(!item).flag`, which is null whatever the item.
        return _node("not_expression", self._expression(self._PREFIX_POWER))

    def _token_nud_expref(self, token: Token) -> Node:
        return _node("expref", self._expression()) | {"start": token["start"]}

    def _token_nud_lbrace(self, token: Token) -> Any:
        if not self._text.startswith("{{", token["start"]):
            return self._parse_multi_select_hash()
        self._advance()
        outer, self._in_template = self._in_template, True
        node = self._expression()
        self._in_template = outer
        self._match("rbrace")
        self._match("rbrace")
        return _node("template", node)

    def _token_nud_lbracket(self, token: Token) -> Any:
        if self._current_token() == "number" and self._lookahead(1) not in ("rbracket", "colon"):
            return self._parse_multi_select_list()
        return super()._token_nud_lbracket(token)

    def _parse_multi_select_list(self) -> Any:
        if self._current_token() == "number" and self._lookahead(1) == "rbracket":
            self._fail("An index takes no dot before it.", self._lookahead_token(-2))
        return super()._parse_multi_select_list()

    def _parse_slice_expression(self) -> Any:
        start = self._lookahead_token(0)["start"]
        return super()._parse_slice_expression() | {"start": start}

    def _token_led_plus(self, left: Node) -> Node:
        operator = self._lookahead_token(-1)
        right = self._expression(self.BINDING_POWER[operator["type"]])
        return _node("arithmetic", left, right, value=operator["value"])

    _token_led_minus = _token_led_times = _token_led_plus

    def _token_led_lparen(self, left: Node) -> Node:
        name = self._lookahead_token(-2)
        if left["type"] != "field" or name["type"] != "unquoted_identifier":
            self._fail("Only a function's name can be called.", name)
        arguments: list[Node] = []
        while self._current_token() != "rparen":
            if arguments:
                self._match_multiple_tokens(["comma", "rparen"])
            arguments.append(self._expression())
        self._advance()
        return _node("function_expression", *arguments, value=name["value"]) | {"start": name["start"]}

    def _raise_parse_error_for_token(self, token: Token, reason: str) -> NoReturn:
        self._raise_parse_error_maybe_eof([], token)

    def _error_nud_token(self, token: Token) -> NoReturn:
        self._raise_parse_error_maybe_eof([], token)

    def _raise_parse_error_maybe_eof(self, expected_type: str | list[str], token: Token) -> NoReturn:
        kinds = [expected_type] if isinstance(expected_type, str) else expected_type
        expected = " or ".join(dict.fromkeys(repr(_SPELLINGS[k]) if k in _SPELLINGS else "a name" for k in kinds))
        found = "The expression ends too soon" if token["type"] == "eof" else f"Unexpected {token['value']!r:.40}"
        if token["type"] == "unquoted_identifier" and (operator := _OPERATORS.get(token["value"].lower())):
            self._fail(f"{found}. Write {operator}.", token)
        self._fail(f"{found}: expected {expected}." if expected else f"{found}.", token)

    def _fail(self, message: str, token: Token) -> NoReturn:
        raise ExpressionSyntaxError(pointing(message, self._text, token["start"]))


def read_expression(text: str, id_roots: tuple[str, ...] = ("stages",)) -> Node:
    """jmespath's syntax tree of a whole text. After `id_roots` comes a stage's id, which may have hyphens."""
    return _Parser(text, _Lexer(text, 0, id_roots).tokens(in_template=False), in_template=False).until("eof")


def read_template(text: str, opening: int) -> tuple[Node, int]:
    """The syntax tree of the template whose `{{` is at `opening`, and the position after its `}}`."""
    tokens = _Lexer(text, opening + 2).tokens(in_template=True)
    closing = tokens[-1]["start"]
    if not text.startswith("}}", closing):
        message = "This template is not closed by }}. For two braces as text, write {{'{{'}}."
        raise ExpressionSyntaxError(pointing(message, text, opening))
    return _Parser(text, tokens, in_template=True).until("rbrace"), closing + 2
