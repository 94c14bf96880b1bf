// Choosing a statement's month, and saving it as CSV.

import { download } from "../api.js";
import { monthName } from "../format.js";
import { button, menu } from "../ui/parts.js";
import { toast } from "../ui/toast.js";

export function monthActions(page, { month, months }, csvPath, fileName) {
  const options = [...new Set([...months, month])].map((each) => [each, monthName(each)]);
  const save = () =>
    download(csvPath, { month }, `${fileName}-${month}.csv`).catch((error) =>
      toast(error.message, "bad"),
    );
  return [
    menu("Month", options, month, (chosen) => page.choose("month", chosen)),
    button("Download CSV", save, { symbol: "download" }),
  ];
}
