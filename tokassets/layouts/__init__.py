"""The bytes of the files that trainers read: a module a layout, for import, export and `verify`."""
