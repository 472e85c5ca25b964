//! Lists as other programs write them, from the file to the table.
