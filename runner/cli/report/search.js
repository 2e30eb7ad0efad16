// Shows only the sample rows that hold every word typed, and the chosen status.
for (const section of document.querySelectorAll(".samples")) {
  const words = section.querySelector("input");
  const status = section.querySelector("select");
  const rows = [...section.querySelectorAll("tbody tr")].map((row) => ({
    row,
    text: [...row.cells].map((cell) => cell.textContent).join("\n").toLowerCase(),
  }));
  const filter = () => {
    const wanted = words.value.toLowerCase().split(/\s+/);
    for (const { row, text } of rows) {
      const otherStatus = status.value && row.dataset.status !== status.value;
      row.hidden = Boolean(otherStatus) || !wanted.every((word) => text.includes(word));
    }
    section.querySelector("output").value = rows.filter(({ row }) => !row.hidden).length;
  };
  words.addEventListener("input", filter);
  status.addEventListener("input", filter);
}
