"""A small FastAPI application. Start it with: LIBRARY_KEY=a-long-secret uvicorn library:app --app-dir examples/api"""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, Field

BOOKS = {
    1: {"id": 1, "title": "Persuasion", "author": "Jane Austen"},
    2: {"id": 2, "title": "Middlemarch", "author": "George Eliot"},
}


class Loan(BaseModel):
    member: str
    days: int = Field(14, ge=1, le=60)


def check_key(key: Annotated[str, Depends(APIKeyHeader(name="X-Api-Key", scheme_name="key"))]) -> None:
    if key != os.environ["LIBRARY_KEY"]:
        raise HTTPException(401, "That key is not known.")


def known_book(book_id: int) -> dict:
    if book_id not in BOOKS:
        raise HTTPException(404, "There is no such book.")
    return BOOKS[book_id]


app = FastAPI(title="Library", dependencies=[Depends(check_key)])


@app.get("/books")
def search_books(text: str, limit: Annotated[int, Query(ge=1, le=50)] = 10) -> list[dict]:
    """Search the library's books by title or author."""
    return [book for book in BOOKS.values() if text.lower() in f"{book['title']} {book['author']}".lower()][:limit]


@app.post("/books/{book_id}/loans", status_code=201)
def lend_book(book: Annotated[dict, Depends(known_book)], loan: Loan) -> dict:
    """Lend a book to a member."""
    return {"title": book["title"], **loan.model_dump()}


@app.delete("/books/{book_id}", status_code=204)
def discard_book(book: Annotated[dict, Depends(known_book)]) -> None:
    """Take a book out of the library for good."""
    del BOOKS[book["id"]]
