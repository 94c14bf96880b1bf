"""Copies rows between databases of either kind, going by the tables that are there.

The code's own tables are not used, since a backup is taken before an upgrade's migration.
"""

from sqlalchemy import JSON, Connection, MetaData, Table, delete, insert, select

ROWS_AT_ONCE = 500


def tables_of(connection: Connection) -> list[Table]:
    """Each comes after those that it refers to."""
    metadata = MetaData()
    metadata.reflect(connection)
    tables = [table for table in metadata.sorted_tables if table.name != "alembic_version"]
    for column in (column for table in tables for column in table.columns):
        if isinstance(column.type, JSON):
            column.type.none_as_null = bool(column.nullable)
    return tables


def copy_rows(source: Connection, target: Connection) -> int:
    """Fill the tables that the migrations have just built. Returns the number of rows."""
    originals = {table.name: table for table in tables_of(source)}
    count = 0
    for table in tables_of(target):
        if target.execute(select(table).limit(1)).first():
            target.execute(delete(table))  # A migration's opening rows.
        query = select(originals[table.name]).execution_options(yield_per=ROWS_AT_ONCE)
        with source.execute(query) as result:
            for rows in result.mappings().partitions():
                target.execute(insert(table), [dict(row) for row in rows])
                count += len(rows)
    return count
