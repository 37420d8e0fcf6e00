// One canvas that shows one plane of a volume, in true proportions and as a radiologist expects it.

// The axis across the slices; those that run rightwards and downwards; and the letters left, right, top and bottom.
export const PLANES = [
  { name: "Axial", axis: 2, u: 0, v: 1, down: 1, sides: "RLAP" },
  { name: "Coronal", axis: 1, u: 0, v: 2, down: -1, sides: "RLSI" },
  { name: "Sagittal", axis: 0, u: 1, v: 2, down: -1, sides: "APSI" },
];
const COLOURS = { accept: "#5cc98d", reject: "#8593a1", unsure: "#f0b452", "": "#ff9d42" };
const READ_AHEAD = 4;
const CROSSHAIR_GAP_MM = 12;

export class Viewport {
  // A scene has a volume, a plane, the crosshair's `point`, the view's `centre`, its `zoom`, and how to draw.
  scene = null;
  // The slice on the canvas. While the next is on its way, labels, outlines and clicks stay true to this one.
  shown = null;
  direction = 1;
  image = document.createElement("canvas");

  constructor(canvas, onError) {
    Object.assign(this, { canvas, onError });
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  show(scene) {
    if (scene?.volume !== this.scene?.volume || scene?.plane !== this.scene?.plane) this.shown = null;
    this.scene = scene;
    this.frame ||= requestAnimationFrame(() => this.draw());
    if (!this.isFetching) this.fetchSlices();
  }

  get wanted() {
    return this.scene.volume.index(this.scene.plane.axis, this.scene.point);
  }

  // Only the newest wish is fetched, so a fast wheel skips slices and never leaves a backlog.
  async fetchSlices() {
    this.isFetching = true;
    try {
      for (let index; (index = this.missing()) !== undefined; ) {
        await this.scene.volume.fetch(this.scene.plane.axis, index, this.scene.slab);
        this.arrived = index;
        this.frame ||= requestAnimationFrame(() => this.draw());
      }
    } catch (error) {
      this.onError(error);
    }
    this.isFetching = false;
  }

  missing() {
    if (!this.scene) return undefined;
    const { volume, plane, slab } = this.scene;
    const ahead = Array.from({ length: READ_AHEAD + 1 }, (_, step) => this.wanted + step * this.direction);
    return ahead.find((index) => volume.has(plane.axis, index) && !volume.cached(plane.axis, index, slab));
  }

  // In CSS pixels for each mm.
  get scale() {
    const { volume, plane, zoom, fitted = volume } = this.scene;
    const [width, height] = [plane.u, plane.v].map((axis) => fitted.shape[axis] * fitted.spacing[axis]);
    return zoom * Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height);
  }

  toCanvas(point) {
    const { plane, centre } = this.scene;
    return [
      this.canvas.clientWidth / 2 + this.scale * (point[plane.u] - centre[plane.u]),
      this.canvas.clientHeight / 2 + this.scale * (point[plane.v] - centre[plane.v]) * plane.down,
    ];
  }

  // The LPS point under a mouse event.
  toPoint(event) {
    const { volume, plane, centre } = this.scene;
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    const point = [];
    point[plane.axis] = volume.place(plane.axis, this.shown.index);
    point[plane.u] = centre[plane.u] + (event.clientX - left - width / 2) / this.scale;
    point[plane.v] = centre[plane.v] + ((event.clientY - top - height / 2) / this.scale) * plane.down;
    return point;
  }

  huAt(point) {
    const { volume, plane } = this.scene;
    const [column, row] = [plane.u, plane.v].map((axis) => volume.index(axis, point));
    const isInside = volume.has(plane.u, column) && volume.has(plane.v, row);
    return isInside ? this.shown.hu[row * volume.shape[plane.u] + column] : undefined;
  }

  isVisible(point) {
    const [x, y] = this.toCanvas(point);
    return x > 0 && y > 0 && x < this.canvas.clientWidth && y < this.canvas.clientHeight;
  }

  draw() {
    this.frame = null;
    const { canvas, scene } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    if (!scene || !canvas.width) return;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    this.takeSlice();
    if (this.shown) {
      this.drawSlice(context);
      if (scene.outlines) this.drawMarks(context);
    }
    this.drawLabels(context);
    canvas.dataset.slice = this.shown?.index ?? "";
    this.onDrawn?.();
  }

  takeSlice() {
    const { volume, plane, slab, window } = this.scene;
    if (!volume.has(plane.axis, this.wanted)) return void (this.shown = null);
    const candidates = this.shown ? [this.wanted, this.arrived, this.shown.index] : [this.wanted];
    const index = candidates.find((one) => volume.cached(plane.axis, one, slab) && this.isOnTheWay(one));
    const hu = volume.cached(plane.axis, index, slab);
    if (!hu || (hu === this.shown?.hu && window === this.shown.window)) return;
    if (this.shown && index !== this.shown.index) this.direction = Math.sign(index - this.shown.index);
    this.shown = { index, hu, window };

    const pixels = new ImageData(volume.shape[plane.u], volume.shape[plane.v]);
    const [low, gain] = [window.level - window.width / 2, 255 / window.width];
    for (let at = 0; at < hu.length; at++) {
      pixels.data[4 * at] = pixels.data[4 * at + 1] = pixels.data[4 * at + 2] = (hu[at] - low) * gain;
      pixels.data[4 * at + 3] = 255;
    }
    Object.assign(this.image, { width: pixels.width, height: pixels.height });
    this.image.getContext("2d").putImageData(pixels, 0, 0);
  }

  isOnTheWay(index) {
    return !this.shown || (index - this.shown.index) * (this.wanted - index) >= 0;
  }

  // Within `paint`, coordinates are the plane's two in LPS mm.
  inMillimetres(context, paint) {
    context.save();
    context.translate(...this.toCanvas([0, 0, 0]));
    context.scale(this.scale, this.scale * this.scene.plane.down);
    paint();
    context.restore();
  }

  drawSlice(context) {
    const { volume, plane } = this.scene;
    const corner = [plane.u, plane.v].map((axis) => volume.place(axis, -0.5));
    const size = [plane.u, plane.v].map((axis) => volume.shape[axis] * volume.spacing[axis]);
    this.inMillimetres(context, () => context.drawImage(this.image, ...corner, ...size));
  }

  drawMarks(context) {
    const { volume, plane, point, marks, selected } = this.scene;
    const depth = volume.place(plane.axis, this.shown.index);
    for (const mark of marks) {
      const outline = volume.outlines[mark.id];
      const path = new Path2D(outline?.[plane.axis][this.shown.index]);
      const isCut = outline
        ? this.shown.index in outline[plane.axis]
        : Math.abs(mark.point[plane.axis] - depth) <= Math.max(mark.radius, volume.spacing[plane.axis] / 2);
      if (!isCut) continue;
      if (!outline) path.arc(mark.point[plane.u], mark.point[plane.v], mark.radius + 2, 0, 2 * Math.PI);
      context.strokeStyle = context.fillStyle = COLOURS[mark.verdict];
      this.inMillimetres(context, () => {
        context.lineWidth = (mark.id === selected ? 1.6 : 1) / this.scale;
        context.setLineDash(outline ? [] : [4 / this.scale]);
        context.stroke(path);
      });
      const [x, y] = this.toCanvas(mark.point);
      const offset = (mark.radius + 2) * this.scale;
      context.fillText(mark.number, x + offset, y - offset);
    }
    const [x, y] = this.toCanvas(point);
    const gap = Math.max(CROSSHAIR_GAP_MM, 1.5 * (marks.find((mark) => mark.id === selected)?.radius ?? 0)) * this.scale;
    context.strokeStyle = "#62b0f080";
    context.stroke(new Path2D(`M${x - gap} ${y}H0M${x + gap} ${y}H9999M${x} ${y - gap}V0M${x} ${y + gap}V9999`));
  }

  drawLabels(context) {
    const { volume, plane, point, slab, title } = this.scene;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const write = (text, x, y, align) => {
      Object.assign(context, { textAlign: align, fillStyle: "#dce4ec", strokeStyle: "#000c", lineWidth: 3 });
      context.strokeText(text, x, y);
      context.fillText(text, x, y);
    };
    context.lineJoin = "round";
    const [left, right, top, bottom] = plane.sides;
    write(left, 10, height / 2 + 4, "center");
    write(right, width - 10, height / 2 + 4, "center");
    write(top, width / 2, 16, "center");
    write(bottom, width / 2, height - 7, "center");
    write(`${plane.name}${slab ? " MIP" : ""}`, 8, 16, "left");
    if (title) write(title, 8, 32, "left");
    if (!volume.has(plane.axis, this.wanted)) write("This place is outside this scan", width / 2, height / 2, "center");
    if (this.shown && plane.axis === 2) {
      write(`Slice ${volume.sliceNumber(point.with(2, volume.place(2, this.shown.index)))}`, width - 8, 16, "right");
    }
    const barMm = [50, 20, 10, 5, 1].find((mm) => mm * this.scale < width / 5) ?? 1;
    write(`${barMm} mm`, 8, height - 14, "left");
    context.strokeRect(8, height - 9, barMm * this.scale, 2);
    context.fillRect(8, height - 9, barMm * this.scale, 2);
  }
}
