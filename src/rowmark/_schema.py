"""One schema for the whole output: settle it on the first part, and hold later parts to it."""

from typing import Any

import pyarrow as pa

from rowmark._errors import SchemaError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_FAMILIES = [
    (pa.types.is_integer, pa.types.is_floating),
    (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary),
    (pa.types.is_decimal,),
    (pa.types.is_duration,),
]


def widen(*schemas: pa.Schema) -> pa.Schema:
    return pa.unify_schemas(schemas, promote_options="permissive")


def has_unknown(kind: pa.DataType) -> bool:
    """Say whether a type, or a type inside it, comes from nothing but nulls."""
    return pa.types.is_null(kind) or any(
        has_unknown(kind.field(index).type) for index in range(kind.num_fields)
    )


def fits(have: Any, want: Any) -> bool:
    """Say whether a checked cast keeps the meaning. Arrow alone would turn "007" into 7."""
    if have == want or pa.types.is_null(have):
        return True
    if pa.types.is_dictionary(have) or pa.types.is_dictionary(want):
        return fits(*(t.value_type if pa.types.is_dictionary(t) else t for t in (have, want)))
    if pa.types.is_struct(have) and pa.types.is_struct(want):
        return all(f.name in want.names and fits(f.type, want[f.name].type) for f in have)
    if isinstance(have, _LISTS) and isinstance(want, _LISTS):
        return fits(have.value_type, want.value_type)
    if pa.types.is_timestamp(have) and pa.types.is_timestamp(want):
        return (have.tz is None) == (want.tz is None)
    return any(all(any(test(t) for test in tests) for t in (have, want)) for tests in _FAMILIES)


def propose(tables: list[pa.Table], declared: pa.Schema | None) -> pa.Schema:
    """Choose the output's schema from the first results and the caller's ``schema``."""
    fields = {field.name: field for field in declared or ()}
    names = tables[0].column_names
    for name in names:
        if name in fields:
            continue
        kinds = dict.fromkeys(t.schema.field(name).type for t in tables if name in t.column_names)
        known = [kind for kind in kinds if not has_unknown(kind)]
        if len(known) == 1 and all(fits(kind, known[0]) for kind in kinds):
            kinds = dict.fromkeys(known)
        try:
            fields[name] = widen(*(pa.schema([(name, kind)]) for kind in kinds)).field(0)
        except pa.ArrowException:
            listed = " and ".join(map(str, kinds))
            raise SchemaError(f"fn returns {listed} in column {name!r}. Keep to one.") from None
        if has_unknown(fields[name].type):
            raise SchemaError(
                f"Column {name!r} holds only nulls or empty lists so far, which leaves its type "
                f"open. Name the type: schema=pyarrow.schema([({name!r}, ...)])."
            )
    complete = declared is not None and len(declared) == len(fields)
    return pa.schema(
        [fields[name] for name in (fields if complete else dict.fromkeys([*names, *fields]))]
    )


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    if sorted(table.column_names) != sorted(schema.names):
        raise SchemaError(
            f"fn returned the columns {table.column_names}, but the output has {schema.names}. "
            "Return the same columns for every batch, or choose a new output."
        )
    columns = []
    for field in schema:
        column = table[field.name]
        try:
            if not fits(column.type, field.type):
                raise pa.ArrowInvalid("the types differ in kind")
            columns.append(column.cast(field.type))
        except pa.ArrowException as error:
            raise SchemaError(
                f"fn returned {column.type} in column {field.name!r}, but the output has "
                f"{field.type} ({error}). Return that type, or name a wider one with schema= "
                "and choose a new output."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def check_declared(declared: pa.Schema | None, pinned: pa.Schema | None) -> None:
    if declared is None or pinned is None:
        return
    for field in declared:
        if field.name not in pinned.names or pinned.field(field.name).type != field.type:
            raise SchemaError(
                f"schema= gives column {field.name!r} the type {field.type}, which the committed "
                "parts don't have. Match them, or choose a new output."
            )
