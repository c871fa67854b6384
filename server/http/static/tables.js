// The tables and other tensors of the chosen version.

import { choose } from "./address.js";
import { $, badge, cell, choosableRow, element, note, numberCell } from "./draw.js";
import { count, size, whole } from "./words.js";

export const tableOf = ({ tables }, name) => Object.values(tables).find((table) => table.name === name);

// The rows that the histogram leaves out. Behind a key map, it counts those of the matrix.
export function flawsOf({ nan_rows, infinite_rows }) {
  const flaws = [
    nan_rows && `${count(nan_rows, "row")} with NaN`,
    infinite_rows && `${count(infinite_rows, "row")} with infinity`,
  ];
  return flaws.filter(Boolean).map((text) => badge(text, "warning"));
}

export function drawTables({ tables, tensors }, version, heldBack, current) {
  // A reason quotes the name of the table that it is about.
  const blamed = (name) => heldBack.some((reason) => reason.includes(`'${name}'`) || reason.includes(`"${name}"`));
  const tableRow = (table) => {
    const { name, short_name } = table;
    const extras = [short_name && note(short_name), blamed(name) && badge("held this version back", "warning")];
    return choosableRow(
      {
        id: `table-${name}`,
        label: name,
        current: table === current,
        onclick: () => table === current || choose({ table: name, keys: null, near: null }),
      },
      [...extras.filter(Boolean), ...flawsOf(table)],
      keysCell(table),
      typeCell(table),
      numberCell("rows", whole(table.rows)),
      numberCell("width", whole(table.dim)),
      numberCell("size", size(table.nbytes)),
    );
  };
  const others = Object.values(tensors).filter(({ name }) => !Object.hasOwn(tables, name));
  $("tables-title").textContent = `${count(Object.keys(tables).length, "table")} in v${version}`;
  $("tables").replaceChildren(...Object.values(tables).map(tableRow));
  $("other-tensors").hidden = !others.length;
  $("tensors-title").textContent = count(others.length, "other tensor");
  $("tensors").replaceChildren(...others.map(tensorRow));
}

// The list scrolls by itself, and a link may choose a table far down in it.
export function revealTable() {
  const [row, list] = [$("tables").querySelector("[aria-current=true]"), $("tables").closest(".scroll")];
  if (row && (row.offsetTop < list.scrollTop || row.offsetTop >= list.scrollTop + list.clientHeight)) {
    list.scrollTop = row.offsetTop - list.clientHeight / 2;
  }
}

function tensorRow(tensor) {
  const shape = cell(tensor.shape.join(" × ") || "scalar");
  return element("tr", {}, cell(tensor.name), typeCell(tensor), shape, numberCell("size", size(tensor.nbytes)));
}

const typeCell = ({ dtype, stored_dtype }) =>
  stored_dtype === dtype ? cell(dtype) : cell(`${dtype} `, note(`as ${stored_dtype}`));

function keysCell({ name, keyed_by, key_type, matrix, ids_from }) {
  if (!matrix) return cell(keyed_by === "row number" ? "row numbers" : `${key_type} keys`);
  const origin = [ids_from && `from ${ids_from}`, matrix !== name && `rows of ${matrix}`].filter(Boolean).join("; ");
  return cell(`${key_type} ids, ${keyed_by === "hash" ? "hashed" : "by key map"} `, note(origin));
}
