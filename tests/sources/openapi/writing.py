"""Short ways to write the parts of a document."""

TEXT = {"type": "string"}


def document(paths, version="3.1.0", **rest):
    return {"openapi": version, "info": {"title": "Test", "version": "1"}, "paths": paths, **rest}


def one(method="get", path="/things", **fields):
    """The paths of a document whose only tool is `op`."""
    return {path: {method: {"operationId": "op", **fields}}}


def parameter(name, place="query", schema=None, **fields):
    return {"name": name, "in": place, "schema": schema or {}, **fields}


def body(schema, media_type="application/json", required=True, **fields):
    return {"required": required, "content": {media_type: {"schema": schema, **fields}}}


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}
