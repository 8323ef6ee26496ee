import axios from "axios";

for (const url of process.argv.slice(2)) {
  const response = await axios.get(url, { responseType: "text", validateStatus: null });
  console.log(response.data);
}
