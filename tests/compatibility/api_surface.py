"""The routes and models of an OpenAPI document, without its prose and its limits."""

from tests.compatibility.surface import Surface


def describe_api(document) -> Surface:
    surface = Surface()
    models = document.get("components", {}).get("schemas", {})
    described = set()

    def add_model(role, name, model):
        """A model that travels both ways is listed twice, since the promises differ."""
        if (role, name) in described:
            return
        described.add((role, name))
        surface.add(f"{role} {name}")
        for field, schema in model.get("properties", {}).items():
            is_listed = field in model.get("required", ())
            place = f"{role} {name}", field
            if role == "request":
                surface.add(*place, traits=traits(role, schema), is_required=is_listed)
            else:
                is_sent = is_listed or "default" in schema
                surface.add(*place, traits=traits(role, schema) + ["always sent"] * is_sent)

    def kinds(role, schema):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            add_model(role, name, models[name])
            return [name]
        if "properties" in schema:
            add_model(role, schema["title"], schema)
            return [schema["title"]]
        if "anyOf" in schema:
            return [kind for choice in schema["anyOf"] for kind in kinds(role, choice)]
        for key, container in (("items", "list"), ("additionalProperties", "map")):
            if isinstance(schema.get(key), dict):
                return [f"{container} of {kind}" for kind in kinds(role, schema[key])]
        return [schema.get("type", "anything")]

    def traits(role, schema):
        # A request may come to take more types. A reply that gains one, such as null, breaks.
        found = sorted(set(kinds(role, schema)))
        return (found if role == "request" else [" or ".join(found)]) + _choices(schema)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            surface.add(route, traits=[operation["operationId"]])
            for it in operation.get("parameters", ()):
                place = route, f"{it['in']} {it['name']}"
                accepted = traits("request", it["schema"])
                surface.add(*place, traits=accepted, is_required=it.get("required", False))
            if body := operation.get("requestBody"):
                accepted = traits("request", body["content"]["application/json"]["schema"])
                surface.add(route, "body", traits=accepted, is_required=body.get("required", False))
            for status, reply in operation["responses"].items():
                for media, content in reply.get("content", {"empty": {}}).items():
                    sent = traits("reply", content.get("schema", {}))
                    surface.add(route, f"{status} {media}", traits=sent)
    return surface


def _choices(schema):
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    parts = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    return [f"'{value}'" for value in values] + [it for part in parts for it in _choices(part)]
