"use strict";

function sortKey(cell) {
  if (cell.classList.contains("number")) {
    return "value" in cell.dataset ? Number(cell.dataset.value) : null;
  }
  return cell.textContent === "-" ? null : cell.textContent;
}

// Cells with no figure go last, whichever way the column is sorted.
function compare(a, b, direction) {
  if (a === null || b === null) {
    return (a === null) - (b === null);
  }
  return direction * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
}

function sortBy(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) {
    other.removeAttribute("aria-sort");
  }
  header.setAttribute("aria-sort", direction === 1 ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const key = (row) => sortKey(row.cells[header.cellIndex]);
  body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b), direction)));
}

for (const header of document.querySelectorAll("table.sortable th")) {
  header.addEventListener("click", () => sortBy(header));
}
