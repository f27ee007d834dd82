import { showDocs } from "./docs.js";
import { renderError } from "./dom.js";
import { showHub } from "./hub.js";

const main = document.querySelector("main");
const showPage = location.pathname.endsWith("/docs") ? showDocs : showHub;
showPage(main).catch((error) => main.replaceChildren(renderError(error)));
