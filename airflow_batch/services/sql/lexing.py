"""Tells a query's code from its comments and quotations, by the rules of each database."""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlparse import keywords, tokens
from sqlparse.engine import StatementSplitter
from sqlparse.lexer import Lexer

_DEPENDS_ON_DIALECT = re.compile(r"[\\#\[]|q'", re.I)
_ROUTINE = re.compile(r"\s*(declare\b|create\b[^;(]*\b(procedure|function|trigger|package|type\s+body)\b)", re.I)
_FINAL_END = re.compile(r"\bend(\s+\w+)?[\s;]*$", re.I)


class Syntax(NamedTuple):
    """What a database makes of the text of a query, where databases differ. The defaults are the standard's."""

    backslash_escapes: bool = False
    hash_comments: bool = False
    spaced_comments: bool = False
    """Two dashes begin a comment only if a space follows, so that `1--1` is 2."""
    bracketed_names: bool = False
    q_quotations: bool = False
    """A text may be written as `q'[it's]'`."""
    array_parameters: bool = False
    returning: str = "returning"
    """The word that makes a statement which writes also yield rows."""


POSTGRES = Syntax(array_parameters=True)
MYSQL = Syntax(backslash_escapes=True, hash_comments=True, spaced_comments=True)
SQL_SERVER = Syntax(bracketed_names=True, returning="output")
ORACLE = Syntax(q_quotations=True)


class Lexed(NamedTuple):
    code: str
    """The query, with each comment as spaces and each quotation as double quotes, so that positions still match."""
    statements: int
    is_balanced: bool
    """Whether every quotation ends."""


def syntaxes_that_differ(query: str) -> tuple[Syntax, ...]:
    """A syntax for each way in which databases might read the query."""
    return (POSTGRES, MYSQL, SQL_SERVER, ORACLE) if _DEPENDS_ON_DIALECT.search(query) else (POSTGRES,)


@lru_cache(256)
def lex(query: str, syntax: Syntax) -> Lexed:
    found = list(_lexer(syntax).get_tokens(query))
    code = "".join(_blanked(kind, text) for kind, text in found)
    splitter: Any = StatementSplitter
    statements = sum(
        any(_blanked(token.ttype, token.value).strip("; \t\r\n") for token in statement.tokens)
        for statement in splitter().process(iter(found))
    )
    # PL/SQL declares variables, each with its semicolon, ahead of BEGIN. The splitter takes those for statements.
    if ";" not in code or (_ROUTINE.match(code) and _FINAL_END.search(code)):
        statements = min(statements, 1)
    return Lexed(code, statements, not any(kind is tokens.Error and text in "'\"" for kind, text in found))


def _blanked(kind: Any, text: str) -> str:
    if kind in tokens.Comment:
        return " " * len(text)
    return '"' * len(text) if kind is tokens.Literal or kind in tokens.String else text


@cache
def _lexer(syntax: Syntax) -> Any:
    """sqlparse reads all dialects at once, so that 'C:\\' never ends and `a # b` is a comment. These rules go first."""
    escape = r"\\[\s\S]|" if syntax.backslash_escapes else ""
    quotations = [rf"{quote}(?:{escape}[^{quote}]|{quote}{quote})*+{quote}" for quote in "'\""]
    quotations += [r"`[^`]*`", r"E'(?:\\[\s\S]|[^']|'')*+'"]
    if syntax.bracketed_names:
        quotations.append(r"\[(?:[^\]]|\]\])*+\]")
    if syntax.q_quotations:
        quotations.append(r"N?Q'(?:\[[\s\S]*?\]|\{[\s\S]*?\}|\([\s\S]*?\)|<[\s\S]*?>|(\S)[\s\S]*?\1)'")
    rules = [(pattern, tokens.String) for pattern in quotations]
    if syntax.hash_comments:
        rules += [(r"#.*", tokens.Comment.Single), (r"\w+(?=#)", tokens.Name)]
    if syntax.spaced_comments:
        rules.append((r"-(?=-\S)", tokens.Operator))
    rules += [(r"['\"]", tokens.Error), (r"[#\[+]|/(?!\*)|\||AT\b", tokens.Operator)]
    lexer: Any = Lexer()
    lexer.default_initialization()
    lexer.set_SQL_REGEX([*rules, *keywords.SQL_REGEX])
    return lexer
