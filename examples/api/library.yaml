openapi: 3.0.3
info: {title: Library, version: "1.0"}
servers:
  - url: http://127.0.0.1:8000
security:
  - key: []
paths:
  /books:
    get:
      operationId: search_books
      summary: Search the library's books by title or author.
      parameters:
        - {name: text, in: query, required: true, description: Words to look for., schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 50, default: 10}}
      responses:
        200:
          description: The books that match.
  /books/{book_id}/loans:
    post:
      operationId: lend_book
      summary: Lend a book to a member.
      parameters:
        - {name: book_id, in: path, required: true, schema: {type: integer}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              $ref: "#/components/schemas/Loan"
      responses:
        201:
          description: The new loan.
  /books/{book_id}:
    delete:
      operationId: discard_book
      summary: Take a book out of the library for good.
      parameters:
        - {name: book_id, in: path, required: true, schema: {type: integer}}
      responses:
        204:
          description: It is gone.
components:
  schemas:
    Loan:
      type: object
      required: [member]
      properties:
        member: {type: string}
        days: {type: integer, minimum: 1, maximum: 60, default: 14}
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Api-Key}
